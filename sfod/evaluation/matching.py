"""Detections matched to reference boxes once, for figures that are computed many times over.

The reference is either true labels or a teacher's boxes. Each of its boxes has a *worth*, the
probability that it is an object, which is 1 for a label.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pycocotools.mask import iou

from sfod.evaluation.detection import Detections, to_xywh

_MIN_IOU = 0.5


class Reference(NamedTuple):
    """One image's corners [n, 4], classes [n] and worths [n].

    A box of worth 0 is a region in which detections of its class, or with class -1 of any class,
    are ignored.
    """

    boxes: np.ndarray
    classes: np.ndarray
    worths: np.ndarray


def overlaps(first: np.ndarray, second: np.ndarray, regions: bool = False) -> np.ndarray:
    """The IoU [n, m] of corners; with `regions`, the fraction of each first box in each second."""
    if not (len(first) and len(second)):
        return np.zeros((len(first), len(second)))
    return iou(to_xywh(first), to_xywh(second), [int(regions)] * len(second))


def _match_image(found: Detections, reference: Reference) -> np.ndarray:
    """Rows [n, 3] of class, score and hit. Each reference box goes to its best-scored detection."""
    order = np.argsort(-found.scores, kind="stable")
    boxes, scores, classes = (part[order] for part in found)
    same_class, overlap = classes[:, None] == reference.classes, overlaps(boxes, reference.boxes)
    fits = same_class & (overlap >= _MIN_IOU) & (reference.worths > 0)
    hits = np.zeros(len(boxes))
    if len(matched := np.flatnonzero(fits.any(axis=1))):
        wanted = (fits * (reference.worths + 1e-3 * overlap))[matched].argmax(axis=1)
        taken, first = np.unique(wanted, return_index=True)
        hits[matched[first]] = reference.worths[taken]

    regions = reference.worths == 0
    inside = overlaps(boxes, reference.boxes[regions], regions=True) >= _MIN_IOU
    inside &= (same_class | (reference.classes < 0))[:, regions]
    return np.column_stack([classes, scores, hits])[(hits > 0) | ~inside.any(axis=1)]


@dataclass
class Matches:
    """One model's n detections on I images, ordered by class and then by falling score.

    Attributes:
        images, classes, scores: [n].
        hits: [n], the worth of the reference box that each has found; 0 for a false positive.
        references: rows [m, 3] of image, class and worth.
    """

    images: np.ndarray
    classes: np.ndarray
    scores: np.ndarray
    hits: np.ndarray
    references: np.ndarray
    num_classes: int

    @classmethod
    def of(
        cls, found: Sequence[Detections], references: Sequence[Reference], num_classes: int
    ) -> "Matches":
        """From each image's detections and reference, at IoU 0.5."""
        rows, boxes = [np.zeros((0, 4))], [np.zeros((0, 3))]
        for index, (detections, reference) in enumerate(zip(found, references, strict=True)):
            rows.append(np.insert(_match_image(detections, reference), 0, index, axis=1))
            table = np.column_stack([reference.classes, reference.worths])[reference.worths > 0]
            boxes.append(np.insert(table, 0, index, axis=1))
        images, classes, scores, hits = np.concatenate(rows).T
        order = np.lexsort([-scores, classes])
        images, classes = images[order].astype(int), classes[order].astype(int)
        return cls(images, classes, scores[order], hits[order], np.concatenate(boxes), num_classes)

    def objects(self, weights: np.ndarray) -> np.ndarray:
        """[K]: each class's total worth, if each image counts `weights` [I] times."""
        images, classes = self.references[:, :2].T.astype(int)
        return np.bincount(classes, weights[images] * self.references[:, 2], self.num_classes)

    def ap50(self, weights: np.ndarray) -> np.ndarray:
        """[K]: each class's AP from 0 to 100, without interpolation; 0 if it has no object."""
        counts = weights[self.images]
        gains = counts * self.hits
        precision = self._running_sum(gains) / self._running_sum(counts).clip(min=1e-9)
        areas = np.bincount(self.classes, gains * precision, self.num_classes)
        return 100 * areas / self.objects(weights).clip(min=1e-9)

    def _running_sum(self, values: np.ndarray) -> np.ndarray:
        """The cumulative sum within each class."""
        totals = np.bincount(self.classes, values, self.num_classes)
        return values.cumsum() - (totals.cumsum() - totals)[self.classes]

    def by_threshold(
        self, labels: Sequence[int], weights: np.ndarray, thresholds: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The true and the false positives [T] of the classes `labels`, from each threshold up."""
        own = np.isin(self.classes, labels)
        counts, edges = weights[self.images[own]], np.append(thresholds, np.inf)
        true, false = (
            np.histogram(self.scores[own], edges, weights=counts * share)[0][::-1].cumsum()[::-1]
            for share in (self.hits[own], 1 - self.hits[own])
        )
        return true, false
