"""Which of a teacher's classes stand for which of the user's."""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances

from sfod.data.classes import find_class
from sfod.data.views import CONFIDENT_SCORE
from sfod.modeling.boxes import MATCH_IOU, best_overlap

_MIN_OVERLAPS = 3  # boxes, so that a coincidence is no match
_MIN_PURITY = 2 / 3
_MIN_COVERAGE = 0.2


def match_by_name(theirs: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """The teacher's class -> the user's, where they have the same name or a known synonym."""
    found = {find_class(name, theirs): own for own, name in enumerate(classes)}
    return {their: own for their, own in found.items() if their is not None}


def match_by_overlap(
    own: Sequence[Instances], theirs: Sequence[Instances], by_name: dict[int, int]
) -> dict[int, int]:
    """Further matches, from both detectors' boxes on the same images.

    They are between the classes that `by_name` leaves out. Several of the teacher's may match one
    of the user's, as "car" and "truck" do "vehicle". Among the teacher's confident boxes of a
    class, those that lie on the user's confident boxes of another class must be:

    - at least 3;
    - two thirds of those that lie on any of the user's boxes;
    - a fifth of all;
    - a larger fraction of that class than they cover of any other. A teacher's "truck" lies mostly
      on the user's cars if those are common, and would then teach that trucks are cars.
    """
    own = [found[found.scores >= CONFIDENT_SCORE] for found in own]
    totals = torch.tensor(
        [x for found in own for x in found.pred_classes.tolist()] or [0]
    ).bincount()
    pairs = [torch.zeros(0, 2, dtype=torch.long)]  # each box's class, and the user's there or -1
    for mine, other in zip(own, theirs, strict=True):
        other = other[other.scores >= CONFIDENT_SCORE]
        overlap, nearest = best_overlap(other.pred_boxes.tensor, mine.pred_boxes.tensor)
        beneath = torch.full_like(other.pred_classes, -1)
        beneath[overlap >= MATCH_IOU] = mine.pred_classes[nearest[overlap >= MATCH_IOU]]
        pairs.append(torch.stack([other.pred_classes, beneath], dim=1))
    their_classes, own_classes = torch.cat(pairs).T

    matches = {}
    for their_class in sorted(set(their_classes.tolist()) - set(by_name)):
        beneath = own_classes[their_classes == their_class]
        counts = beneath[beneath >= 0].bincount(minlength=len(totals))
        best = int(counts.argmax())
        needed = max(_MIN_OVERLAPS, _MIN_PURITY * int(counts.sum()), _MIN_COVERAGE * len(beneath))
        most_covered = int((counts / (totals + _MIN_OVERLAPS)).argmax())
        if counts[best] >= needed and best == most_covered and best not in by_name.values():
            matches[their_class] = best
    return matches


def translate(found: Instances, matches: dict[int, int]) -> Instances:
    """A teacher's detections in the user's classes, without those of unmatched classes."""
    classes = [matches.get(their_class, -1) for their_class in found.pred_classes.tolist()]
    translated = Instances(found.image_size, **found.get_fields())
    translated.pred_classes = torch.tensor(classes, dtype=torch.long)
    return translated[translated.pred_classes >= 0]
