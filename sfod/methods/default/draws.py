"""Stage 4: which images a short schedule is spent on."""

from collections.abc import Mapping

import torch
from detectron2.structures import Instances

_MIN_SCORE = 0.2
_SMOOTHING = 10  # confident boxes added to each class, so that one stray box is no rare class


def draw_images(found: Mapping[int, Instances], count: int, balance: float) -> list[int]:
    """`count` keys of `found`, in order and with repeats: class-balanced sampling.

    A fraction `balance` of the draws follows the boxes, and the rest is spread evenly. A box counts
    as its squared score, and a class of n such boxes is drawn in proportion to n^¼, not n.
    """
    keys = sorted(found)
    classes = 1 + max((c for x in found.values() for c in x.pred_classes.tolist()), default=0)
    mass = torch.zeros(len(keys), classes, dtype=torch.float64)
    for row, key in zip(mass, keys):
        scores = found[key].scores.double()
        row.index_add_(0, found[key].pred_classes, scores.square() * (scores > _MIN_SCORE))
    worth = (mass / (mass.sum(dim=0) + _SMOOTHING) ** 0.75).sum(dim=1) + 1e-9
    shares = balance * worth / worth.sum() + (1 - balance) / len(keys)
    places = torch.searchsorted(shares.cumsum(dim=0), (torch.arange(count) + 0.5) / count)
    return [keys[place] for place in places.tolist()]
