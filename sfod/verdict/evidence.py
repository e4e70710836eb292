"""The source and the adapted detector on the same images, against one reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from sfod.data.classes import Labels
from sfod.data.dataset import OBJECT
from sfod.evaluation import Detections
from sfod.evaluation.matching import Matches, Reference
from sfod.modeling.fusion import with_vote

CONFIDENCE = 0.9  # of every interval
_RESAMPLES = 500
_MIN_BOXES = {"labels": 30, "estimate": 8}  # that a class needs in order to count
_HALF_WEIGHT_BOXES = 100  # estimated boxes, at which a class has half of the full weight


@dataclass
class Predictions:
    """Both detectors' boxes on each of some files, in the files' pixels."""

    files: Sequence[str]
    source: Sequence[Detections]
    adapted: Sequence[Detections]


def estimated_reference(teachers: Instances, adapted: Detections) -> Reference:
    """What stands in for an image's labels.

    The teachers share the source model's errors, and would count every correction as a mistake. So
    the adapted model gets a fifth of the vote. With its fused score s, a box is worth

        s² / (s² + (1 - s)²)
    """
    boxes, scores, classes = map(torch.from_numpy, adapted)
    own = Instances(
        teachers.image_size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes
    )
    found = Detections.of({"instances": with_vote(teachers, own)})
    s = found.scores.astype(float)
    return Reference(found.boxes, found.classes, s**2 / (s**2 + (1 - s) ** 2))


@dataclass
class Evidence:
    """Both detectors' matches on I images.

    Attributes:
        basis: "labels" or "estimate".
        name: what messages call the images.
        weights: [I], how many times each image counts.
        ap50: [2, K], of the source and the adapted model in each class.
    """

    basis: str
    name: str
    source: Matches
    adapted: Matches
    weights: np.ndarray
    ap50: np.ndarray

    @classmethod
    def from_labels(
        cls, name: str, labels: Labels, found: Predictions, by_class: Sequence[dict[str, float]]
    ) -> "Evidence":
        """`by_class` holds both models' COCO AP50 by class name, as results.json reports them."""
        references = []
        for boxes, classes, kinds in map(labels.boxes, labels.frames):
            counts = (kinds == OBJECT) & np.isin(classes, labels.scored)
            references.append(Reference(boxes, classes, counts.astype(float)))
        source, adapted = _match(found, references, len(labels.classes))
        ap50 = np.array([[figures.get(x, 0.0) for x in labels.classes] for figures in by_class])
        return cls("labels", name, source, adapted, np.ones(len(references)), ap50)

    @classmethod
    def from_teachers(
        cls,
        teachers: Sequence[Instances],
        weights: Sequence[float],
        found: Predictions,
        num_classes: int,
    ) -> "Evidence":
        """`teachers` holds their fused boxes on each file, in its pixels."""
        references = [estimated_reference(*x) for x in zip(teachers, found.adapted, strict=True)]
        source, adapted = _match(found, references, num_classes)
        counts = np.array(weights)
        ap50 = np.stack([source.ap50(counts), adapted.ap50(counts)])
        return cls("estimate", "the target's validation sample", source, adapted, counts, ap50)

    @cached_property
    def boxes(self) -> np.ndarray:
        """[K]: each class's number of true boxes, or the number that the teachers expect."""
        return self.source.objects(np.ones(len(self.weights)))

    @cached_property
    def counted(self) -> np.ndarray:
        """The classes with enough boxes to count, or else the most frequent one."""
        return np.flatnonzero(self.boxes >= min(_MIN_BOXES[self.basis], self.boxes.max()))

    def _mean(self, by_class: np.ndarray) -> float:
        """The mean over the `counted` classes. With labels, they all have the same weight.

        The estimate for a rare class rests on few boxes, and the teachers err most there. So
        without labels, a class with n boxes has the weight n / (n + 100).
        """
        boxes = self.boxes[self.counted]
        if self.basis == "labels" or not boxes.any():
            return float(by_class[self.counted].mean())
        weights = boxes / (boxes + _HALF_WEIGHT_BOXES)
        return float(np.average(by_class[self.counted], weights=weights))

    @property
    def gain(self) -> float:
        """The adapted model's AP50 less the source's, as the mean over the `counted` classes."""
        return self._mean(self.ap50[1] - self.ap50[0])

    @cached_property
    def interval(self) -> tuple[float, float]:
        """Of the `gain`, by the paired bootstrap: both models get the same resampled images."""

        def gain(weights: np.ndarray) -> float:
            return self._mean(self.adapted.ap50(weights) - self.source.ap50(weights))

        random, count = np.random.default_rng(0), len(self.weights)
        draws = (random.integers(count, size=count) for _ in range(_RESAMPLES))
        gains = [gain(self.weights * np.bincount(draw, minlength=count)) for draw in draws]
        # Resampling uses AP without interpolation, so the interval is moved onto COCO's figure.
        shift = self.gain - gain(self.weights)
        low, high = np.quantile(gains, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]) + shift
        return min(float(low), self.gain), max(float(high), self.gain)


def _match(found: Predictions, references: Sequence[Reference], classes: int) -> list[Matches]:
    return [Matches.of(x, references, classes) for x in (found.source, found.adapted)]
