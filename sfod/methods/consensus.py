"""Self-training on fixed labels from a teacher that knows more than the student."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from torch import Tensor

from sfod.data.loader import Input, Loader, PseudoLabeledLoader
from sfod.errors import SfodError
from sfod.methods.agreement import SCALES, choose_scale
from sfod.methods.base import Method, evaluating
from sfod.methods.sampling import draw_images
from sfod.methods.statistics import choose_statistics
from sfod.modeling import Learner
from sfod.modeling.consensus import Sample, detect, fuse
from sfod.modeling.foundation import Foundation
from sfod.progress import track
from sfod.registry import METHODS

_MOST_EPOCHS = 4  # beyond them the rate falls, so that a few images teach only a little


def _pack(labels: Mapping[int, Instances]) -> dict[int, Any]:
    """Detections as plain values, for the resume file."""
    return {
        i: (x.image_size, x.pred_boxes.tensor, x.scores, x.pred_classes) for i, x in labels.items()
    }


def _unpack(packed: Mapping[int, Any]) -> dict[int, Instances]:
    """The inverse of `_pack`."""
    return {
        i: Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        for i, (size, boxes, scores, classes) in packed.items()
    }


@METHODS.register("consensus")
class Consensus(Method):
    """Chooses the norm statistics, then labels target images once, by fusing the detector's
    boxes on several views. Since the labels never change, errors cannot feed on themselves.

    Args:
        scales: the enlargements to try for one of the views. The other is the mirror image.
        breadth: it screens this many times as many images as the schedule shows.
        balance: the share of the schedule that goes to images by their boxes, rare classes first.
        sample: how many images the statistics and the scale are chosen on.
        shares: the fractions of `SFOD.NORM.BLEND` to try.
        gains: the contrast factors to try, on a model whose statistics are folded away.
        foundation: a pretrained detector, by its name on the Hugging Face hub or its folder, that
            also votes on the classes it knows.

    Attributes:
        form: the statistics that it chose, in words; empty for the source model's.
        screened: the detections on each mirror image, by the image's index in the target.
        labels: the consensus, for the images that are drawn or held out.
    """

    def __init__(
        self,
        scales: Sequence[float] = SCALES,
        breadth: float = 1.5,
        balance: float = 0.8,
        sample: int = 32,
        shares: Sequence[float] = (1 / 3, 1),
        gains: Sequence[float] = (2.0, 4.0),
        foundation: str = "",
    ) -> None:
        super().__init__()
        if min(breadth, sample, *scales) <= 0:
            raise ValueError("scales, breadth and sample must be positive")
        if not 0 <= balance <= 1:
            raise ValueError("balance must lie between 0 and 1")
        self.scales, self.breadth, self.balance = scales, breadth, balance
        self.sample, self.shares, self.gains, self.foundation = sample, shares, gains, foundation
        self.form, self.scale = "", 1.0
        self.screened: dict[int, Instances] = {}
        self.labels: dict[int, Instances] = {}
        self._sample: Sample | None = None
        self._outsider: Foundation | None = None

    def get_extra_state(self) -> dict[str, Any]:
        found = {"screened": _pack(self.screened), "labels": _pack(self.labels)}
        return found | {"form": self.form, "scale": self.scale}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.screened, self.labels = _unpack(state["screened"]), _unpack(state["labels"])
        self.form, self.scale = state["form"], state["scale"]

    @property
    def target(self) -> Loader:
        assert self.domains.target is not None
        return self.domains.target

    @property
    def held_out(self) -> list[int]:
        """The images, from the start of the target's fixed order, that training never sees."""
        return []

    def check(self, model: Learner) -> None:
        super().check(model)
        if model.adapter.task != "detection" or self.domains.target is None:
            raise SfodError("This method labels boxes, so it needs a detector and SFOD.TARGET.")
        if self.foundation:
            self._outsider = Foundation(self.foundation, self.domains.classes, self.cfg)

    def adapt_statistics(self, model: Learner) -> None:
        with evaluating(model):
            self.form, self._sample = choose_statistics(
                model.student,
                lambda: self.survey(model, "Target statistics"),
                lambda: self.survey(model, "Choosing statistics", images=self.sample),
                model.rois,
                [share * self.cfg.SFOD.NORM.BLEND for share in self.shares],
                self.gains,
            )

    def prepare(self, model: Learner, source_statistics: Mapping[str, Tensor]) -> None:
        super().prepare(model, source_statistics)
        with evaluating(model):
            runs = self.survey(model, "Choosing a scale", images=self.sample)
            self.scale, self._sample = choose_scale(self._sample or Sample(runs), self.scales), None

    @property
    def _shown(self) -> int:
        return self.cfg.SOLVER.MAX_ITER * self.cfg.SOLVER.IMS_PER_BATCH

    def _draws(self) -> list[int]:
        """The schedule's images, with their repeats."""
        held_out = set(self.held_out)
        free = {index: x for index, x in self.screened.items() if index not in held_out}
        return draw_images(free or self.screened, max(self._shown, 1), self.balance)

    def _fill(
        self,
        model: Learner,
        found: dict[int, Instances],
        indices: Sequence[int],
        purpose: str,
        look: Callable[[list[Input]], list[Instances]],
    ) -> Iterator[None]:
        """Add those of `indices` that `found` lacks, in every process, a batch at a time."""
        missing = [index for index in dict.fromkeys(indices) if index not in found]
        size = self.pass_size * comm.get_world_size()
        for start in track(range(0, len(missing), size), purpose):
            own: dict[int, Instances] = {}
            with evaluating(model):
                for batch in self.target.readable(missing[start : start + size], self.pass_size):
                    own |= {record["index"]: x.to("cpu") for record, x in zip(batch, look(batch))}
            found.update(ChainMap(*comm.all_gather(own)))
            yield

    def groundwork(self, model: Learner) -> Iterator[None]:
        def screen(batch: list[Input]) -> list[Instances]:
            return detect(model.run(model.student, batch), mirror=True)

        def label(batch: list[Input]) -> list[Instances]:
            run = model.run(model.student, batch)
            mirrored = (self.screened[record["index"]].to(model.device) for record in batch)
            fused = [fuse(pair) for pair in zip(mirrored, detect(run, self.scale))]
            return self._outsider.join(run.images, fused, 1 / 3) if self._outsider else fused

        count = len(self.held_out) + max(round(self.breadth * self._shown), self.sample)
        yield from self._fill(model, self.screened, self.target.order[:count], "Screening", screen)
        if not self.screened:
            raise SfodError(f"None of the first {count} images, in a random order, can be read.")
        chosen = [index for index in self.held_out if index in self.screened] + self._draws()
        yield from self._fill(model, self.labels, chosen, "Labelling", label)

    def loaders(self) -> list[Loader]:
        draws = [index for index in self._draws() if index in self.labels]
        labelled = PseudoLabeledLoader(self.cfg, self.target, self.labels, draws)
        return [*self.domains.loaders[:-1], labelled]

    def rate(self, step: int) -> float:
        images = max(len(self.screened) - len(self.held_out), 1)
        return min(_MOST_EPOCHS * images / max(self._shown, 1), 1)

    def selection(self, model: Learner) -> str:
        return super().selection(model) + f", with {self.form}" * bool(self.form)
