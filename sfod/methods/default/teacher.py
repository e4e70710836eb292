"""Stage 3: a fixed teacher that labels images with test-time augmentation."""

import copy
import logging
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import nn

from sfod.data.duplicates import Gallery, thumbnail
from sfod.data.haze import dehaze, look_hazy
from sfod.data.loader import Input
from sfod.data.views import CONFIDENT_SCORE
from sfod.methods.base import Method
from sfod.methods.default.agreement import consensus_ap, flip_consistency
from sfod.methods.default.statistics import (
    Consistencies,
    Measure,
    State,
    choose_statistics,
    copy_state,
    prefers_dehazing,
    shows_shift,
)
from sfod.methods.default.validation_sample import ValidationSample, draw_validation_sample
from sfod.methods.teachers import OutsideTeachers, OwnViews
from sfod.methods.teachers.own_teachers import DetectView
from sfod.modeling import Learner
from sfod.modeling.fusion import detect, pack, unpack
from sfod.progress import track

logger = logging.getLogger(__name__)

SCALES = (1.5, 1.25, 1.1)
SAMPLE_SIZE = 32
SHARES = (1 / 3, 1)
GAINS = (2.0, 4.0)
_DEHAZED = "the source's statistics on dehazed images"
_MANY_CLASSES = 20  # as Pascal VOC has
_MAX_LABELLED = 200  # images on which outside teachers are calibrated


def is_narrower(labels: Iterable[Instances], num_classes: int) -> bool:
    """Whether a target is far narrower than what a general-purpose detector was trained on: of at
    least 20 classes, under a quarter have a confident box among its `labels`."""
    confident = (found.pred_classes[found.scores >= CONFIDENT_SCORE] for found in labels)
    shown = {label for classes in confident for label in classes.tolist()}
    return num_classes >= _MANY_CLASSES and len(shown) < num_classes / 4


def choose_scale(agreement: Callable[[float], float], scales: Sequence[float]) -> float:
    """The largest of `scales` at which the detector still works, or else 1.

    Enlarging shows small objects better, but ruins a detector that was trained on few sizes.
    A scale is accepted if 100 - agreement(scale) ≤ 1.5 · (100 - agreement(1)).

    Args:
        agreement: the `consensus_ap` of the detections at a scale with those on flipped images.
    """
    allowed = 1.5 * (100 - agreement(1))
    return next((x for x in sorted(scales, reverse=True) if 100 - agreement(x) <= allowed), 1.0)


class ConsensusTeacher(nn.Module):
    """A frozen copy of a detector, with the norm statistics that suit the target best. In haze it
    may instead keep its own statistics, and see dehazed images.

    Its label for an image, the *consensus*, fuses its detections on several views with those of
    other detectors. That is more accurate than its detections on the image itself.

    Args:
        views: the teacher `views`. Without it, the detector sees only the image itself.
        outside: the other detectors.

    Attributes:
        statistics: a description of the chosen statistics; empty for the detector's own.
        adapted: the weights with those statistics, after `calibrate`.
        dehazes: whether it and the outside teachers see dehazed images.
        shifted: whether the target shows a sign of a domain shift.
        scale: of the enlarged view.
        sample: the images on which all that was chosen.
        sample_labels: the consensus on each of them.
    """

    def __init__(
        self, detector: nn.Module, views: OwnViews | None, outside: OutsideTeachers | None = None
    ) -> None:
        super().__init__()
        self.network = copy.deepcopy(detector).requires_grad_(False).eval()
        self.views, self.outside = views, outside
        self.statistics, self.dehazes, self.scale = "", False, 1.0
        self.shifted = False
        self.adapted: State = {}
        self.sample = ValidationSample()
        self.sample_labels: dict[int, Instances] = {}

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "statistics": self.statistics,
            "dehazes": self.dehazes,
            "shifted": self.shifted,
            "scale": self.scale,
            "sample": asdict(self.sample),
            "sample_labels": pack(self.sample_labels),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.statistics, self.scale = state["statistics"], state["scale"]
        self.dehazes, self.shifted = state["dehazes"], state["shifted"]
        self.sample = ValidationSample(**state["sample"])
        self.sample_labels = unpack(state["sample_labels"])

    def detect(
        self, model: Learner, batch: list[Input], scale: float = 1.0, mirror: bool = False
    ) -> list[Instances]:
        """The detections on one view of a batch, on the CPU."""
        if self.dehazes:
            batch = [record | {"image": dehaze(record["image"])} for record in batch]
        with torch.no_grad(), model.autocast():
            return detect(model.run(self.network, batch), scale, mirror)

    def _own(self, view: DetectView) -> list[Instances]:
        """The detector's own opinion on the images that `view` shows it."""
        return view(1, False) if self.views is None else self.views.detect(view, self.scale)

    def _join(self, batch: Sequence[Input], own: Sequence[Instances]) -> Sequence[Instances]:
        return own if self.outside is None else self.outside.join(batch, own)

    def label(self, model: Learner, batch: list[Input]) -> Sequence[Instances]:
        """The consensus on each image of a batch."""
        return self._join(batch, self._own(partial(self.detect, model, batch)))

    def calibrate(
        self,
        method: Method,
        model: Learner,
        sample_size: int = SAMPLE_SIZE,
        shares: Sequence[float] = SHARES,
        gains: Sequence[float] = GAINS,
        scales: Sequence[float] = SCALES,
    ) -> None:
        """Draw the sample, choose the statistics and the scale on it, and label it."""
        target, batch_size = method.domains.deployed, method.pass_size
        labelled: list[list[Input]] = []
        if (loader := method.labelled_target) is not None:
            labelled = list(loader.readable(loader.order[:_MAX_LABELLED], batch_size))
        gallery = Gallery()
        for cells in chain(*comm.all_gather([thumbnail(x["image"]) for x in chain(*labelled)])):
            gallery.add(cells)
        self.sample = draw_validation_sample(
            target, partial(self.detect, model), sample_size, batch_size, gallery
        )

        batches = list(target.readable(list(self.sample.calibration), batch_size))
        view = self._choose_statistics(method, model, batches, shares, gains)
        records = list(chain(*batches))
        if self.views is not None:
            weights = [self.sample.calibration[record["index"]] for record in records]
            self.scale = choose_scale(
                lambda scale: consensus_ap(view(scale, False), view(1, True), weights), scales
            )

        own = self._own(view)
        rest = [index for index in self.sample.images if index not in self.sample.calibration]
        for batch in track([*target.readable(rest, batch_size), *labelled], "Labelling a sample"):
            records += batch
            own += self._own(partial(self.detect, model, batch))
        if self.outside is not None:
            self.outside.calibrate(records, own, self.dehazes)
        labels = {
            record["index"]: found
            for record, found in zip(records, self._join(records, own))
            if "instances" not in record
        }
        self.sample_labels = dict(ChainMap(*comm.all_gather(labels)))
        num_classes = model.adapter.num_classes(method.cfg)
        self.shifted |= is_narrower(self.sample_labels.values(), num_classes)

    def _choose_statistics(
        self,
        method: Method,
        model: Learner,
        batches: list[list[Input]],
        shares: Sequence[float],
        gains: Sequence[float],
    ) -> DetectView:
        """Choose them, and whether to dehaze, on the calibration `batches`. Returns the teacher's
        detections there."""
        indices = [record["index"] for record in chain(*batches)]
        weights = [self.sample.calibration[index] for index in indices]
        occupied_weights = [
            weight if index in self.sample.occupied else 0
            for index, weight in zip(indices, weights)
        ]

        @cache
        def on_sample(statistics: str, scale: float, mirror: bool) -> tuple[Instances, ...]:
            return tuple(x for batch in batches for x in self.detect(model, batch, scale, mirror))

        @cache
        def consistency(statistics: str) -> Consistencies:
            views = on_sample(statistics, 1, False), on_sample(statistics, 1, True)
            overall, occupied = (flip_consistency(*views, x) for x in (weights, occupied_weights))
            logger.info(
                "Flip consistency with %s: net %.1f, ratio %.3f, total %.1f, of which %.1f on "
                "images where the source model finds objects.",
                statistics or "the source's statistics",
                *(overall.net, overall.ratio, overall.total, occupied.total),
            )
            return Consistencies(overall, occupied)

        passes = partial(method.calibration_passes, model, "Target statistics", self.network)
        source, untouched = copy_state(self.network), consistency("")
        self.statistics = choose_statistics(
            self.network, consistency, passes, model.rois, shares, gains
        )
        self.adapted = copy_state(self.network)
        images = [record["image"] for record in chain(*batches)]
        if self.views and self.views.dehaze and any(comm.all_gather(look_hazy(images))):
            self._try_dehazing(consistency, source)
        chosen = _DEHAZED if self.dehazes else self.statistics
        self.shifted = shows_shift(untouched.overall, consistency(chosen).overall)
        return lambda scale, mirror: list(on_sample(chosen, scale, mirror))

    def _try_dehazing(self, measure: Measure, source: State) -> None:
        """Become the `source` model on dehazed images, if that is the better teacher."""
        others = measure(self.statistics), measure("")
        self.network.load_state_dict(source)
        self.dehazes = True
        if not prefers_dehazing(measure(_DEHAZED), *others):
            self.network.load_state_dict(self.adapted)
            self.dehazes = False
