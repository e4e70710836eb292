"""A guard against collapse that needs no labels.

It cannot tell which of two sound detectors is better. It catches one that has lost the objects
that an earlier one was sure of, or that sees objects everywhere.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.structures import Instances, pairwise_iou
from torch import Tensor

from sfod.errors import SfodError
from sfod.losses.distributed import all_sum
from sfod.methods.base import Method, evaluating
from sfod.modeling import Learner
from sfod.modeling.adapters.detector import MATCH_IOU, DetectorPass
from sfod.modeling.norms import statistics_layers, was_frozen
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


@METHODS.register("guarded")
class Guarded(Method):
    """Ships the model that training started from if the trained one has collapsed.

    Args:
        images: how many target images the models are compared on.
    """

    def __init__(self, images: int = 32) -> None:
        super().__init__()
        self.images = images
        self._start: dict[str, Tensor] = {}
        self._verdict = ""

    def get_extra_state(self) -> dict[str, Tensor]:
        return self._start

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self._start = state

    def _detect(self, model: Learner, network: Any) -> list[Instances]:
        found = []
        with evaluating(model):
            for run in self.survey(model, "Checking for collapse", network, images=self.images):
                assert isinstance(run, DetectorPass)
                found += run.detections()
        return found

    def check(self, model: Learner) -> None:
        super().check(model)
        if model.adapter.task != "detection":
            raise SfodError("The method 'guarded' compares boxes, so it is for detectors only.")

    def adapt_statistics(self, model: Learner) -> None:
        """FrozenBN layers may hold ImageNet's statistics, and replacing those wrecks a detector."""
        if not any(map(was_frozen, statistics_layers(model.student).values())):
            return super().adapt_statistics(model)
        source, before = _copy(model.student), self._detect(model, model.student)
        super().adapt_statistics(model)
        comparison = Comparison.of(before, self._detect(model, model.student))
        if comparison.collapsed:
            model.student.load_state_dict(source)
            logger.warning(
                "Adapting without the statistics step: with it, the detector %s. Its FrozenBN "
                "statistics may not be the source's.",
                comparison,
            )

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
        return self._verdict


def _copy(network: Any) -> dict[str, Tensor]:
    return {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}
