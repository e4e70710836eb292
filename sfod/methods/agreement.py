"""Judging detectors without labels, by how their boxes agree."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from detectron2.utils import comm

from sfod.losses.distributed import all_sum
from sfod.modeling.consensus import Sample, matches

SCALES = (1.5, 1.25, 1.1)


def mirror_agreement(plain: Sequence[Instances], mirrored: Sequence[Instances]) -> float:
    """Confidence that survives mirroring, less the confidence that does not, in all processes.

    Each box adds its score times that of its best match on the other side, and takes off half
    its squared score. A sure box found on both sides is worth 1, and one found once -1/2.
    """
    total = torch.zeros((), device=plain[0].scores.device)
    for first, second in zip(plain, mirrored, strict=True):
        products = F.pad(
            matches(first, second) * first.scores[:, None] * second.scores, (0, 1, 0, 1)
        )
        total += products.amax(dim=0).sum() + products.amax(dim=1).sum()
        total -= (first.scores.square().sum() + second.scores.square().sum()) / 2
    return float(all_sum(total))


def consensus_ap(detections: Sequence[Instances], reference: Sequence[Instances]) -> float:
    """AP50 in percent over all processes, with a stronger teacher's boxes in place of labels.

    Each reference box counts as much as its squared score, and each class as its boxes do.
    """
    ranked, wanted = [torch.zeros(0, 3)], 0.0
    for found, truth in zip(detections, reference, strict=True):
        found, truth = found[found.scores.argsort(descending=True)].to("cpu"), truth.to("cpu")
        worth, which = F.pad(matches(found, truth) * truth.scores.square(), (0, 1)).max(dim=1)
        first = F.one_hot(which, len(truth) + 1).cumsum(dim=0).gather(1, which[:, None])[:, 0] == 1
        ranked.append(torch.stack([found.scores, found.pred_classes, worth * first], dim=1))
        wanted += float(truth.scores.square().sum())
    table, total = torch.cat(comm.all_gather(torch.cat(ranked))), 0.0
    _, classes, gains = table[table[:, 0].argsort(descending=True, stable=True)].T
    for own in classes == classes.unique()[:, None]:
        precision = gains[own].cumsum(dim=0) / own[own].cumsum(dim=0)
        total += float((gains[own] * precision).sum())
    return 100 * total / max(sum(comm.all_gather(wanted)), 1e-6)


def choose_scale(sample: Sample, scales: Sequence[float] = SCALES) -> float:
    """The largest of `scales` that the detector can follow, or else 1.

    An enlargement shows small objects better, but ruins a detector that knows few sizes. It may
    disagree with the mirror image half as much again as the plain image does.
    """

    def disagreement(scale: float) -> float:
        return 100 - consensus_ap(sample.detect(scale), sample.detect(mirror=True))

    allowed = 1.5 * disagreement(1)
    return next((x for x in sorted(scales, reverse=True) if disagreement(x) <= allowed), 1.0)
