"""Metrics that judge a detector without labels, by how its boxes agree with other boxes.

Each takes this process's images, with a weight for each, and returns the figure over all processes.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from detectron2.structures import Instances
from detectron2.utils import comm

from sfod.evaluation import Detections
from sfod.evaluation.matching import Matches, Reference
from sfod.modeling.fusion import matches


class FlipConsistency(NamedTuple):
    """How much of a detector's confidence survives a horizontal flip.

    Both sums run over the boxes of both views, and are halved, so they count confident objects.

    Attributes:
        matched: Σ s · s′ / 2, where s is a box's score and s′ that of its match in the other view.
        total: Σ s² / 2.
    """

    matched: float
    total: float

    @property
    def net(self) -> float:
        """A box of score 1 adds 1 if it is found in both views, and -1/2 if in only one."""
        return 2 * self.matched - self.total

    @property
    def ratio(self) -> float:
        """From 0 to 1. It does not grow with the number of boxes, and invented ones lower it."""
        return self.matched / max(self.total, 1e-9)


def flip_consistency(
    plain: Sequence[Instances], flipped: Sequence[Instances], weights: Sequence[float]
) -> FlipConsistency:
    """From the detections on images and on their flipped copies, both in the images' pixels."""
    matched = total = 0.0
    for first, second, weight in zip(plain, flipped, weights, strict=True):
        products = matches(first, second) * first.scores[:, None] * second.scores
        products = F.pad(products, (0, 1, 0, 1))
        matched += weight * float(products.amax(dim=0).sum() + products.amax(dim=1).sum()) / 2
        total += weight * float(first.scores.square().sum() + second.scores.square().sum()) / 2
    return FlipConsistency(*map(sum, zip(*comm.all_gather((matched, total)))))


def as_reference(labels: Instances) -> Reference:
    """A teacher's boxes in place of true labels. Each is worth its squared score."""
    found = Detections.of({"instances": labels})
    return Reference(found.boxes, found.classes, found.scores.astype(float) ** 2)


def class_aps(
    detections: Sequence[Instances], reference: Sequence[Instances], weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's AP50 from 0 to 100 against a teacher's boxes, and those boxes' worth."""
    own = [
        (Detections.of({"instances": found}), as_reference(labels), weight)
        for found, labels, weight in zip(detections, reference, weights, strict=True)
    ]
    images = list(chain(*comm.all_gather(own)))
    found, references, counts = ([image[i] for image in images] for i in range(3))
    num_classes = 1 + max(x.classes.max(initial=0) for x in (*found, *references)) if images else 1
    matched = Matches.of(found, references, num_classes)
    return matched.ap50(np.array(counts)), matched.objects(np.array(counts))


def consensus_ap(
    detections: Sequence[Instances], reference: Sequence[Instances], weights: Sequence[float]
) -> float:
    """The mean of the `class_aps`, with each class in proportion to its boxes' worth."""
    aps, objects = class_aps(detections, reference, weights)
    return float(aps @ objects / max(objects.sum(), 1e-6))
