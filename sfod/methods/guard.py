"""The default recipe's two decisions, both made without labels.

How far to move the norm statistics is chosen by agreement between mirrored images. After training,
a check for collapse catches a detector that has lost the objects it was sure of, or that sees
objects everywhere. It cannot tell which of two sound detectors is better.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor

from sfod.errors import SfodError
from sfod.losses.distributed import all_sum
from sfod.methods.base import Method, evaluating
from sfod.modeling import Learner
from sfod.modeling.adapters.detector import MATCH_IOU, DetectorPass
from sfod.registry import METHODS

logger = logging.getLogger(__name__)

_SURE = 0.5  # the score of a confident box
_FOUND = 0.3  # the score at which another model counts as finding it
_ENOUGH = 10  # confident boxes; fewer say nothing


@dataclass
class Comparison:
    """Counts of confident boxes: an earlier model's, those of them kept, and a later model's."""

    before: int
    kept: int
    after: int

    @classmethod
    def of(cls, earlier: Sequence[Instances], later: Sequence[Instances]) -> "Comparison":
        """From the two models' detections on the same images, in all processes."""
        counts = []
        for old, new in zip(earlier, later, strict=True):
            old, found = old[old.scores >= _SURE], new[new.scores >= _FOUND]
            same = pairwise_iou(old.pred_boxes, found.pred_boxes) >= MATCH_IOU
            same &= old.pred_classes[:, None] == found.pred_classes
            counts.append([len(old), int(same.any(dim=1).sum()), int((new.scores >= _SURE).sum())])
        return cls(*all_sum(torch.tensor(counts, device=later[0].scores.device).sum(0)).tolist())

    @property
    def collapsed(self) -> bool:
        """Whether half the boxes are lost, or their number has more than trebled."""
        lost = self.before >= _ENOUGH and 2 * self.kept < self.before
        return lost or self.after > 3 * max(self.before, _ENOUGH)

    def __str__(self) -> str:
        return f"kept {self.kept} of {self.before} confident boxes and now finds {self.after}"


def mirror_agreement(plain: Sequence[Instances], mirrored: Sequence[Instances]) -> float:
    """Confidence that survives mirroring, less the confidence that does not, in all processes.

    Each box adds its score times that of its best match on the other side, and takes off half
    its squared score. A sure box found on both sides is worth 1, and one found once -1/2.
    """
    total = torch.zeros((), device=plain[0].scores.device)
    for first, second in zip(plain, mirrored, strict=True):
        x1, y1, x2, y2 = second.pred_boxes.tensor.T
        width = second.image_size[1]
        back = Boxes(torch.stack([width - x2, y1, width - x1, y2], dim=1))
        same = pairwise_iou(first.pred_boxes, back) >= MATCH_IOU
        same &= first.pred_classes[:, None] == second.pred_classes
        products = F.pad(same * first.scores[:, None] * second.scores, (0, 1, 0, 1))
        total += products.amax(dim=0).sum() + products.amax(dim=1).sum()
        total -= (first.scores.square().sum() + second.scores.square().sum()) / 2
    return float(all_sum(total))


@METHODS.register("guarded")
class Guarded(Method):
    """Chooses the statistics, and ships the model that training started from if it collapses.

    Args:
        images: how many target images the models are compared on.
        shares: the fractions of `SFOD.NORM.BLEND` to choose among.
    """

    def __init__(self, images: int = 32, shares: Sequence[float] = (0, 1 / 3, 2 / 3, 1)) -> None:
        super().__init__()
        self.images, self.shares = images, sorted(shares)
        self._start: dict[str, Tensor] = {}
        self._blend = 0.0
        self._verdict = ""

    def get_extra_state(self) -> dict[str, Any]:
        return {"start": self._start, "blend": self._blend}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._start, self._blend = state["start"], state["blend"]

    def _detect(self, model: Learner, network: Any, mirror: bool = False) -> list[Instances]:
        found = []
        with evaluating(model):
            for run in self.survey(model, "Comparing models", network, images=self.images):
                run = model.adapter(network, [x.flip(2) for x in run.images]) if mirror else run
                assert isinstance(run, DetectorPass)
                found += run.detections()
        return found

    def check(self, model: Learner) -> None:
        super().check(model)
        if model.adapter.task != "detection":
            raise SfodError("The method 'guarded' compares boxes, so it is for detectors only.")

    def adapt_statistics(self, model: Learner) -> None:
        """Target statistics undo fog, but can hurt where the scenes themselves differ, as at
        night, and they wreck FrozenBN layers that hold ImageNet's. So try several blends."""
        student, source = model.student, _copy(model.student)
        super().adapt_statistics(model)
        target = _copy(student)

        def blend(share: float) -> None:
            moved = {k: v.lerp(target[k], share) for k, v in source.items() if ".running_" in k}
            student.load_state_dict(source | moved)

        scores = {}
        for share in self.shares:
            blend(share)
            agreement = mirror_agreement(*(self._detect(model, student, m) for m in (False, True)))
            logger.info("Agreement is %.1f at %.2f of the blend.", agreement, share)
            scores[share] = agreement - (share > 0)  # a change must be worth one sure box
        best = max(scores, key=scores.__getitem__)
        blend(best)
        self._blend = best * self.cfg.SFOD.NORM.BLEND

    def prepare(self, model: Learner, source_statistics: Mapping[str, Tensor]) -> None:
        super().prepare(model, source_statistics)
        self._start = _copy(model.student)

    def finish(self, model: Learner) -> dict[str, Tensor]:
        statistics = super().finish(model)
        trained, after = _copy(model.exported), self._detect(model, model.exported)
        model.exported.load_state_dict(self._start)
        comparison = Comparison.of(self._detect(model, model.exported), after)
        if comparison.collapsed:
            self._verdict = f"the model from before training, since the trained one {comparison}"
            logger.warning("Training collapsed. Lower SOLVER.BASE_LR or SOLVER.MAX_ITER.")
        else:
            model.exported.load_state_dict(trained)
            self._verdict = f"{super().selection(model)}; on a sample of the images it {comparison}"
        return statistics

    def selection(self, model: Learner) -> str:
        return f"{self._verdict}. Its norm statistics are {self._blend:.0%} the target's"


def _copy(network: Any) -> dict[str, Tensor]:
    return {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}
