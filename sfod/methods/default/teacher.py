"""Stage 3: a fixed teacher that labels images with test-time augmentation."""

import copy
import logging
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import torch
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import nn

from sfod.data.loader import Input
from sfod.methods.base import Method
from sfod.methods.default.agreement import consensus_ap, flip_consistency
from sfod.methods.default.statistics import Consistencies, choose_statistics
from sfod.methods.default.validation_sample import ValidationSample, draw_validation_sample
from sfod.methods.teachers import OutsideTeachers
from sfod.modeling import Learner
from sfod.modeling.fusion import detect, fuse, pack, unpack

logger = logging.getLogger(__name__)

SCALES = (1.5, 1.25, 1.1)
SAMPLE_SIZE = 32
SHARES = (1 / 3, 1)
GAINS = (2.0, 4.0)
_MAX_LABELLED = 200  # images on which outside teachers are calibrated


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
    """A frozen copy of a detector, with the norm statistics that suit the target best.

    Its label for an image, the *consensus*, fuses its detections on the flipped image with those on
    an enlarged one. That is more accurate than its detections on the image itself.

    Args:
        outside: other detectors, whose detections are fused in as well.

    Attributes:
        statistics: a description of the chosen statistics; empty for the detector's own.
        scale: of the enlarged view.
        sample: the images on which those two were chosen.
        sample_labels: the consensus on each of them.
    """

    def __init__(self, detector: nn.Module, outside: OutsideTeachers | None = None) -> None:
        super().__init__()
        self.network = copy.deepcopy(detector).requires_grad_(False).eval()
        self.outside = outside
        self.statistics, self.scale = "", 1.0
        self.sample = ValidationSample()
        self.sample_labels: dict[int, Instances] = {}

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "statistics": self.statistics,
            "scale": self.scale,
            "sample": asdict(self.sample),
            "sample_labels": pack(self.sample_labels),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.statistics, self.scale = state["statistics"], state["scale"]
        self.sample = ValidationSample(**state["sample"])
        self.sample_labels = unpack(state["sample_labels"])

    def detect(
        self, model: Learner, batch: list[Input], scale: float = 1.0, mirror: bool = False
    ) -> list[Instances]:
        """The detections on one view of a batch, on the CPU."""
        with torch.no_grad():
            return [x.to("cpu") for x in detect(model.run(self.network, batch), scale, mirror)]

    def consensus(self, record: Input, flipped: Instances, enlarged: Instances) -> Instances:
        """One image's label, from its detections on the two views and the outside teachers'."""
        fused = fuse([flipped, enlarged])
        return fused if self.outside is None else self.outside.join(record, fused)

    def label(
        self, model: Learner, flipped: Mapping[int, Instances], batch: list[Input]
    ) -> list[Instances]:
        """The consensus on a batch, given the detections on each `flipped` image by its index."""
        enlarged = self.detect(model, batch, self.scale)
        return [self.consensus(x, flipped[x["index"]], found) for x, found in zip(batch, enlarged)]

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
        self.sample = draw_validation_sample(
            target, partial(self.detect, model), sample_size, batch_size
        )
        batches = list(target.readable(list(self.sample.images), batch_size))
        records = [record for batch in batches for record in batch]
        weights = [self.sample.images[record["index"]] for record in records]
        occupied_weights = [
            weight if record["index"] in self.sample.occupied else 0
            for record, weight in zip(records, weights)
        ]

        @cache
        def on_sample(statistics: str, scale: float, mirror: bool) -> list[Instances]:
            return [x for batch in batches for x in self.detect(model, batch, scale, mirror)]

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
        self.statistics = choose_statistics(
            self.network, consistency, passes, model.rois, shares, gains
        )
        view = partial(on_sample, self.statistics)
        self.scale = choose_scale(
            lambda scale: consensus_ap(view(scale, False), view(1, True), weights), scales
        )
        if self.outside is not None and self.outside.teachers:
            own = [fuse(views) for views in zip(view(1, True), view(self.scale, False))]
            self._calibrate_outside(method, model, records, own)
        labels = {
            record["index"]: self.consensus(record, flipped, enlarged)
            for record, flipped, enlarged in zip(records, view(1, True), view(self.scale, False))
        }
        self.sample_labels = dict(ChainMap(*comm.all_gather(labels)))

    def _calibrate_outside(
        self, method: Method, model: Learner, sample: list[Input], own: list[Instances]
    ) -> None:
        """On the `sample` with the detector's `own` consensus, and on any labelled images."""
        assert self.outside is not None
        records, own = list(sample), list(own)
        if (labelled := method.labelled_target) is not None:
            for batch in labelled.readable(labelled.order[:_MAX_LABELLED], method.pass_size):
                views = (
                    self.detect(model, batch, mirror=True),
                    self.detect(model, batch, self.scale),
                )
                records += batch
                own += [fuse(both) for both in zip(*views)]
        self.outside.calibrate(records, own)
