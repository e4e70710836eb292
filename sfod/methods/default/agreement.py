"""Metrics that judge a detector without labels, by how its boxes agree with other boxes.

Each takes this process's images, with a weight for each, and returns the figure over all processes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from detectron2.utils import comm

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


def consensus_ap(
    detections: Sequence[Instances], reference: Sequence[Instances], weights: Sequence[float]
) -> float:
    """AP50 from 0 to 100, with a stronger teacher's boxes in place of labels.

    Each reference box counts as its squared score, and each class in proportion to its boxes.
    """
    rows, wanted = [torch.zeros(0, 4)], 0.0
    for found, truth, weight in zip(detections, reference, weights, strict=True):
        found, truth = found[found.scores.argsort(descending=True)].to("cpu"), truth.to("cpu")
        worth, which = F.pad(matches(found, truth) * truth.scores.square(), (0, 1)).max(dim=1)
        first = F.one_hot(which, len(truth) + 1).cumsum(dim=0).gather(1, which[:, None])[:, 0] == 1
        columns = [found.scores, found.pred_classes, worth * first, torch.full_like(worth, weight)]
        rows.append(torch.stack(columns, dim=1))
        wanted += weight * float(truth.scores.square().sum())
    table, total = torch.cat(comm.all_gather(torch.cat(rows))), 0.0
    _, classes, hits, counts = table[table[:, 0].argsort(descending=True, stable=True)].T
    for label in classes.unique():
        own = classes == label
        gains = hits[own] * counts[own]
        total += float((gains * gains.cumsum(dim=0) / counts[own].cumsum(dim=0)).sum())
    return 100 * total / max(sum(comm.all_gather(wanted)), 1e-6)
