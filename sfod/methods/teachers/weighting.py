"""How much an outside teacher's vote counts on each class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.structures import Instances, pairwise_iou
from torch import Tensor

from sfod.data.views import CONFIDENT_SCORE
from sfod.methods.default.agreement import consensus_ap
from sfod.modeling.boxes import MATCH_IOU
from sfod.modeling.fusion import fuse, matches

_SCALE = 1.5
_MAX_WEIGHT = 0.45  # without labels, a teacher alone cannot make a box confident
_MIN_WEIGHT = 0.05  # under it a teacher is not worth running
_PRIOR_BOXES = 3
_PRIOR_LABELS = 30
_GRID = [x / 10 for x in range(9)]


def recall(
    found: Sequence[Instances], reference: Sequence[Instances], num_classes: int
) -> tuple[Tensor, Tensor]:
    """The mean score that `found` gives to the confident boxes of `reference`; 0 for a miss.

    A box counts as its squared score.

    Returns:
        Each class's mean [K], and that over all classes. The first is shrunk towards the second,
        as if 3 more boxes had that value.
    """
    hits, boxes = torch.zeros(num_classes), torch.zeros(num_classes)
    for detections, truth in zip(found, reference, strict=True):
        truth = truth[truth.scores >= CONFIDENT_SCORE]
        scores = F.pad(matches(truth, detections) * detections.scores, (0, 1)).amax(dim=1)
        hits.index_add_(0, truth.pred_classes, scores * truth.scores.square())
        boxes.index_add_(0, truth.pred_classes, truth.scores.square())
    overall = hits.sum() / (boxes.sum() + 1)
    return (hits + _PRIOR_BOXES * overall) / (boxes + _PRIOR_BOXES), overall


def count_missed(own: Sequence[Instances], theirs: Sequence[Instances], num_classes: int) -> Tensor:
    """[K]: how many of a teacher's confident boxes match no confident box of the detector."""
    counts = torch.zeros(num_classes, dtype=torch.long)
    for both in zip(own, theirs, strict=True):
        mine, other = (found[found.scores >= CONFIDENT_SCORE] for found in both)
        missed = ~matches(other, mine).any(dim=1)
        counts += other.pred_classes[missed].bincount(minlength=num_classes)
    return counts


def estimate_weights(
    own: Sequence[Instances], theirs: Sequence[Instances], known: Sequence[int], num_classes: int
) -> Tensor:
    """A teacher's weights [K] without labels; 0 on the classes that are not `known` to it.

    A teacher is credible if it finds the objects that the detector is sure of, and it is useful if
    the detector misses objects that the teacher is sure of. In one class alone, those may as well
    be the teacher's mistakes, so the detector's misses over all classes count too. With the
    `recall` r of a class and R of all classes:

        weight = min(1.5 · r(theirs, own) · (1 - r(own, theirs)) · (1 - R(own, theirs)), 0.45)
    """
    is_known = torch.isin(torch.arange(num_classes), torch.tensor(known, dtype=torch.long))
    own = [found[is_known[found.pred_classes]] for found in own]
    credibility, _ = recall(theirs, own, num_classes)
    found, found_overall = recall(own, theirs, num_classes)
    weights = _SCALE * credibility * (1 - found) * (1 - found_overall)
    return weights.clamp(max=_MAX_WEIGHT) * (is_known & (weights >= _MIN_WEIGHT))


def fit_weights(
    labelled: Sequence[tuple[Instances, Instances, Instances]], known: Sequence[int], prior: Tensor
) -> Tensor:
    """A teacher's weights [K], from labelled images.

    With n true boxes of a class, and w the weight that gives the fused detections the best AP50:

        weight = (n · w + 30 · prior) / (n + 30)

    Args:
        labelled: for each image the detector's detections, the teacher's, and the true boxes.
    """
    truths = [
        Instances(
            x.image_size,
            pred_boxes=x.gt_boxes,
            scores=torch.ones(len(x)),
            pred_classes=x.gt_classes,
        )
        for _, _, x in labelled
    ]
    fused = {
        weight: [
            fuse_weighted(own, [theirs], torch.full((1, len(prior)), weight))
            for own, theirs, _ in labelled
        ]
        for weight in _GRID
    }
    weights = prior.clone()
    for label in known:
        truth = [x[x.pred_classes == label] for x in truths]
        count, expected = sum(map(len, truth)), float(prior[label])
        scores = {
            weight: consensus_ap(
                [x[x.pred_classes == label] for x in found], truth, [1] * len(truth)
            )
            for weight, found in fused.items()
        }
        best = max(_GRID, key=lambda weight: (scores[weight], -abs(weight - expected)))
        weights[label] = (count * best + _PRIOR_LABELS * expected) / (count + _PRIOR_LABELS)
    return weights


def discount_disputed(theirs: Instances, own: Instances) -> Instances:
    """A teacher's detections, with lower scores where the detector sees another class.

    Data sets draw the line between two classes differently, as between car and truck, and the
    user's detector knows the user's line. With its best scores on a box for the teacher's class
    and for any other:

        score ← score · (1 - max(other - same, 0))
    """
    near = pairwise_iou(theirs.pred_boxes, own.pred_boxes) >= MATCH_IOU
    agree = theirs.pred_classes[:, None] == own.pred_classes
    same, other = (F.pad(near * x * own.scores, (0, 1)).amax(dim=1) for x in (agree, ~agree))
    scores = theirs.scores * (1 - (other - same).clamp(min=0))
    return Instances(theirs.image_size, **theirs.get_fields() | {"scores": scores})


def fuse_weighted(own: Instances, theirs: Sequence[Instances], weights: Tensor) -> Instances:
    """The detector's detections, fused with T teachers' by their `weights` [T, K].

    A teacher's weight w is its fraction of a vote with the detector alone. So with several, each
    counts w / (1 - w) times as much as the detector.
    """
    odds = torch.cat([torch.ones_like(weights[:1]), weights / (1 - weights)])
    opinions = [own, *(discount_disputed(found, own) for found in theirs)]
    return fuse(opinions, F.normalize(odds, p=1, dim=0).T)
