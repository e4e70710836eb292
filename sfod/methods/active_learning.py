"""Choosing the images that are most worth labelling."""

from collections.abc import Mapping
from functools import partial

import torch
from detectron2.structures import Instances
from torch import Tensor

from sfod.data.duplicates import Gallery, thumbnail
from sfod.data.loader import Input
from sfod.methods.default.consensus import Consensus
from sfod.modeling import Learner

_MIN_SEARCHED = 1000  # images, or all of a smaller target
_SHORTLIST = 3  # images that every teacher labels, for each one that is wanted
_MIN_SCORE = 0.1


def most_informative(
    found: Mapping[int, Instances], thumbnails: Mapping[int, Tensor], num_classes: int, count: int
) -> list[int]:
    """At most `count` keys of `found`, best first, and none a near-duplicate of another.

    A box of score s has the uncertainty s · (1 - s). The choice greedily maximises the sum over
    classes of √(uncertainty on the chosen images), so that a common class cannot fill it.
    """
    keys = list(found)
    uncertainty = torch.zeros(len(keys), num_classes)
    for row, key in zip(uncertainty, keys):
        boxes = found[key][found[key].scores >= _MIN_SCORE]
        row.index_add_(0, boxes.pred_classes, boxes.scores * (1 - boxes.scores))

    chosen: list[int] = []
    total, gallery = torch.zeros(num_classes), Gallery()
    tried = torch.zeros(len(keys), dtype=torch.bool)
    while len(chosen) < count and not tried.all():
        best = int((total + uncertainty).sqrt().sum(dim=1).masked_fill(tried, -1).argmax())
        tried[best] = True
        if thumbnails[keys[best]] not in gallery:
            gallery.add(thumbnails[keys[best]])
            chosen.append(keys[best])
            total += uncertainty[best]
    return chosen


def suggest_images(method: Consensus, model: Learner, count: int) -> dict[int, Instances]:
    """The target images to label, by index and best first, each with the teachers' consensus.

    The detector alone picks a shortlist, and the consensus picks among that.
    """
    teacher, target = method.teacher, method.domains.deployed
    num_classes = model.adapter.num_classes(method.cfg)
    plain: dict[int, Instances] = {}
    thumbnails: dict[int, Tensor] = {}

    def pre_label(batch: list[Input]) -> list[Instances]:
        thumbnails.update({record["index"]: thumbnail(record["image"]) for record in batch})
        return teacher.detect(model, batch)

    searched = target.order[: max(_MIN_SEARCHED, 10 * count)]
    for found in target.map(pre_label, searched, method.pass_size, "Pre-labelling"):
        plain.update(found)
    shortlist = most_informative(plain, thumbnails, num_classes, _SHORTLIST * count)

    labels: dict[int, Instances] = {}
    label = partial(teacher.label, model)
    for found in target.map(label, shortlist, method.pass_size, "Labelling"):
        labels.update(found)
    return {i: labels[i] for i in most_informative(labels, thumbnails, num_classes, count)}
