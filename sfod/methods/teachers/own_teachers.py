"""The two teachers that are made from the user's own detector."""

from collections.abc import Callable, Sequence

import torch
from detectron2.structures import Instances

from sfod.data.loader import Input
from sfod.modeling import Learner
from sfod.modeling.fusion import detect, fuse
from sfod.registry import TEACHERS

OWN_TEACHERS = ("views", "ema")

# A detector's detections on some images, at a scale and perhaps flipped.
DetectView = Callable[[float, bool], list[Instances]]


@TEACHERS.register("views")
class OwnViews:
    """The detector with test-time augmentation: on the flipped image, and on an enlarged one.

    Args:
        dehaze: whether the teachers may see dehazed images, where that helps the detector.
    """

    name = "the detector's own views"

    def __init__(self, dehaze: bool = True) -> None:
        self.dehaze = dehaze

    def detect(self, view: DetectView, scale: float) -> list[Instances]:
        """Each image's detections on both views, fused."""
        return [fuse(both) for both in zip(view(1, True), view(scale, False))]


@TEACHERS.register("ema")
class EmaTeacher:
    """The moving average of the student, whose detections join the labels in each step.

    It sees the unaugmented image. At first it knows less than the fixed labels do, so it votes
    only in the later part of a run.

    Args:
        weight: its fraction of the vote.
        start: the fraction of the run after which it votes.
    """

    name = "its EMA teacher"

    def __init__(self, weight: float = 0.25, start: float = 0.75) -> None:
        if not (0 < weight <= 1 and 0 <= start < 1):
            raise ValueError("weight and start must lie between 0 and 1")
        self.weight, self.start = weight, start

    def join(self, model: Learner, batch: Sequence[Input]) -> None:
        """Fuse its detections into those that each record of a step's `batch` brings."""
        if model.progress < self.start or not batch:
            return
        with torch.no_grad(), model.autocast():
            found = detect(model.run(model.teacher, batch))
        weights = torch.tensor([1 - self.weight, self.weight])
        for record, own in zip(batch, found):
            record["detections"] = fuse([record["detections"], own], weights)
