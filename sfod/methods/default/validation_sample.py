"""Stage 1: the unlabelled images on which models are compared.

A random sample of a camera that mostly sees nothing would hold no object. So images are sampled
from two strata, those in which the source model finds an object and those in which it does not.
Each image is weighted by how many of the target's it stands for.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from detectron2.structures import Instances
from torch import Tensor

from sfod.data.duplicates import Gallery, thumbnail
from sfod.data.loader import Input, Loader
from sfod.data.views import CONFIDENT_SCORE
from sfod.errors import SfodError

MAX_SEARCHED = 1000  # images in which to look for objects
_WHOLE_SAMPLE = 3  # times the calibration part
_HELD_OUT_FRACTION = 0.2  # at most, of the target's distinct images


@dataclass
class ValidationSample:
    """Images by their index in the target. Each mapping gives their weights, which average 1.

    Attributes:
        images: the whole sample, without near-duplicates. Untrained models are compared on it.
        calibration: the part of it on which the norm statistics and the views are chosen.
        held_out: the part of it that a guarded run does not train on.
        occupied: the part of it in which the source model finds an object.
    """

    images: dict[int, float] = field(default_factory=dict)
    calibration: dict[int, float] = field(default_factory=dict)
    held_out: dict[int, float] = field(default_factory=dict)
    occupied: list[int] = field(default_factory=list)


@dataclass
class _Stratum:
    kept: list[int] = field(default_factory=list)
    gallery: Gallery = field(default_factory=Gallery)
    seen: int = 0
    distinct: int = 0

    def offer(self, index: int, cells: Tensor, capacity: int) -> None:
        self.seen += 1
        if cells not in self.gallery:
            self.distinct += 1
            if len(self.kept) < capacity:
                self.kept.append(index)
                self.gallery.add(cells)


def _weights(parts: list[tuple[list[int], int]]) -> dict[int, float]:
    """From each stratum's sampled images and its size."""
    weights = {index: size / len(indices) for indices, size in parts for index in indices}
    return {index: w * len(weights) / sum(weights.values()) for index, w in weights.items()}


def reserved_images(target: Loader) -> set[int]:
    """Of a target with videos, the images from which the held-out ones are taken; else none.

    Frames that are close in time show the same objects, so a fifth of the target is reserved in
    whole stretches of footage. A still counts as a stretch of its own.
    """
    if not target.stretches:
        return set()
    stretches = [target.stretches.get(file, file) for file in target.files]
    names = list(dict.fromkeys(stretches))
    random.Random(target.seed[0]).shuffle(names)
    sizes, chosen, count = Counter(stretches), set(), 0
    for name in names:
        if count + sizes[name] <= _HELD_OUT_FRACTION * len(target):
            chosen.add(name)
            count += sizes[name]
    return {index for index, name in enumerate(stretches) if name in chosen}


def draw_validation_sample(
    target: Loader,
    detect: Callable[[list[Input]], list[Instances]],
    size: int,
    batch_size: int,
    labelled: Gallery,
) -> ValidationSample:
    """Search the target, in its random order, for images in which `detect` finds objects.

    The calibration part holds `size` of them, and the whole sample three times as many. In each, up
    to half as many empty images join them, or more if that is needed to reach the number.

    Args:
        labelled: the images that train with true labels, which must not be held out.
    """

    def describe(batch: list[Input]) -> Iterator[tuple[bool, Tensor]]:
        for record, found in zip(batch, detect(batch)):
            yield bool((found.scores >= CONFIDENT_SCORE).any()), thumbnail(record["image"])

    occupied, empty, whole = _Stratum(), _Stratum(), _WHOLE_SAMPLE * size
    reserved, trained = reserved_images(target), set()
    searched = sorted(target.order, key=lambda index: index not in reserved)[:MAX_SEARCHED]
    for described in target.map(describe, searched, batch_size, "Looking for objects"):
        for index, (has_objects, cells) in described.items():
            if len(occupied.kept) < whole:
                (occupied if has_objects else empty).offer(index, cells, whole)
                if cells in labelled or (target.stretches and index not in reserved):
                    trained.add(index)
        if len(occupied.kept) == whole:
            break
    if not (seen := occupied.seen + empty.seen):
        raise SfodError(
            f"None of {len(searched)} images can be read, such as {target.files[searched[0]]}."
        )

    def first(count: int) -> dict[int, float]:
        empties = empty.kept[: max(count // 2, count - len(occupied.kept))]
        return _weights([(occupied.kept[:count], occupied.seen), (empties, empty.seen)])

    images = first(whole)

    def held_out(stratum: _Stratum) -> list[int]:
        most = int(_HELD_OUT_FRACTION * stratum.distinct * len(target) / seen)
        return [index for index in stratum.kept if index in images and index not in trained][:most]

    return ValidationSample(
        images,
        first(size),
        _weights([(held_out(stratum), stratum.seen) for stratum in (occupied, empty)]),
        occupied.kept,
    )
