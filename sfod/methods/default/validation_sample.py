"""Stage 1: the unlabelled images on which models are compared.

A random sample of a camera that mostly sees nothing would hold no object. So images are sampled
from two strata, those in which the source model finds an object and those in which it does not.
Each image is weighted by how many of the target's it stands for.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from detectron2.structures import Instances
from torch import Tensor

from sfod.data.duplicates import Gallery, thumbnail
from sfod.data.loader import Input, Loader
from sfod.data.views import CONFIDENT_SCORE
from sfod.errors import SfodError

MAX_SEARCHED = 1000  # images in which to look for objects
_HELD_OUT_FRACTION = 0.2  # at most, of the target's distinct images


@dataclass
class ValidationSample:
    """Images by their index in the target. Each mapping gives their weights, which average 1.

    Attributes:
        images: the whole sample, without near-duplicates. Untrained models are compared on it.
        held_out: the part of it that a guarded run does not train on.
        occupied: the part of it in which the source model finds an object.
    """

    images: dict[int, float] = field(default_factory=dict)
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


def draw_validation_sample(
    target: Loader, detect: Callable[[list[Input]], list[Instances]], size: int, batch_size: int
) -> ValidationSample:
    """Search the target, in its random order, for `size` images in which `detect` finds objects.

    Up to half as many empty images join them, or more if that is needed to reach `size`.
    """

    def describe(batch: list[Input]) -> Iterator[tuple[bool, Tensor]]:
        for record, found in zip(batch, detect(batch)):
            yield bool((found.scores >= CONFIDENT_SCORE).any()), thumbnail(record["image"])

    occupied, empty = _Stratum(), _Stratum()
    searched = target.order[:MAX_SEARCHED]
    for described in target.map(describe, searched, batch_size, "Looking for objects"):
        for index, (has_objects, cells) in described.items():
            if len(occupied.kept) < size:
                (occupied if has_objects else empty).offer(index, cells, size)
        if len(occupied.kept) == size:
            break
    if not (seen := occupied.seen + empty.seen):
        raise SfodError(
            f"None of {len(searched)} images can be read, such as {target.files[searched[0]]}."
        )
    del empty.kept[max(size // 2, size - len(occupied.kept)) :]

    def held_out(stratum: _Stratum) -> list[int]:
        return stratum.kept[: int(_HELD_OUT_FRACTION * stratum.distinct * len(target) / seen)]

    return ValidationSample(
        _weights([(stratum.kept, stratum.seen) for stratum in (occupied, empty)]),
        _weights([(held_out(stratum), stratum.seen) for stratum in (occupied, empty)]),
        occupied.kept,
    )
