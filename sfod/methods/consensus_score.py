"""A detector's AP50 against the teachers' labels, by which the guard compares its candidates."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from detectron2.structures import Instances

from sfod.data.loader import Loader
from sfod.methods.default.agreement import class_aps
from sfod.modeling.fusion import with_vote

_CLASS_EVIDENCE = 10  # the worth of labels from which a class is judged by itself

ByImage = Mapping[int, Instances]  # by the image's index in the target


class Score(NamedTuple):
    """A model's AP50 against the teachers' labels.

    Attributes:
        mean: over the classes. One whose labels are worth n counts n / (n + 10).
        by_class: the AP50 of each class with n ≥ 10.
        worth_by_class: n for each of those.
    """

    mean: float
    by_class: dict[int, float]
    worth_by_class: dict[int, float]


def detect_on(detector: Any, target: Loader, indices: Iterable[int], batch_size: int) -> ByImage:
    """A plain model's detections on this process's share of the images, on the CPU."""
    found = {}
    for batch in target.readable(list(indices), batch_size):
        outputs = detector([{"image": record["image"]} for record in batch])
        for record, output in zip(batch, outputs):
            found[record["index"]] = output["instances"].to("cpu")
    return found


def consensus_score(found: ByImage, labels: ByImage, weights: Mapping[int, float]) -> Score:
    """Score the detections `found` against the teachers' `labels`, with each image's weight."""
    aps, objects = class_aps(
        list(found.values()), [labels[i] for i in found], [weights[i] for i in found]
    )
    shares = objects / (objects + _CLASS_EVIDENCE)
    mean = float(aps @ shares / max(shares.sum(), 1e-6))
    worth = {label: float(n) for label, n in enumerate(objects) if n >= _CLASS_EVIDENCE}
    return Score(mean, {label: float(aps[label]) for label in worth}, worth)


def score_with_vote(
    found: ByImage, source: ByImage, labels: ByImage, weights: Mapping[int, float]
) -> Score:
    """The `consensus_score` of a model that may have corrected its teachers.

    The labels share the errors of the `source` model's detections, so a correction counts as a
    mistake. The model's lead is therefore measured on labels in which it has a vote:

        score = AP(source, labels) + AP(model, voted labels) - AP(source, voted labels)

    A class that the vote leaves with too few labels is scored on the labels as they are.
    """
    voted = {index: with_vote(labels[index], own) for index, own in found.items()}
    start, plain = (consensus_score(x, labels, weights) for x in (source, found))
    before, after = (consensus_score(x, voted, weights) for x in (source, found))
    by_class = dict(plain.by_class)
    for label in by_class.keys() & after.by_class.keys():
        by_class[label] = start.by_class[label] + after.by_class[label] - before.by_class[label]
    return Score(start.mean + after.mean - before.mean, by_class, plain.worth_by_class)
