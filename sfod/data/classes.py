"""Matching a data set's classes to a model's by name."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from sfod.data.dataset import ANY_CLASS, CROWD, OBJECT, Dataset, Frame
from sfod.data.images import read_mask
from sfod.errors import SfodError, some

logger = logging.getLogger(__name__)


VOID = 255  # a pixel without a class

_SYNONYMS = {
    "pedestrian": "person",
    "cyclist": "rider",
    "bike": "bicycle",
    "motor": "motorcycle",
    "motorbike": "motorcycle",
    "motobike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _canonical(name: str) -> str:
    return _SYNONYMS.get(_plain(name), _plain(name))


def find_class(name: str, classes: Sequence[str]) -> int | None:
    """The index of `name`: as written, else whatever its case and spacing, else as a synonym."""
    for spell in (str, _plain, _canonical):
        spelled = [spell(other) for other in classes]
        if spell(name) in spelled:
            return spelled.index(spell(name))
    return None


def _spelled_like[T](name: str, mapping: Mapping[str, T]) -> list[T]:
    """The value under `name`, whatever its case and spacing, in a list of one or none."""
    return [value for key, value in mapping.items() if _plain(key) == _plain(name)][:1]


def own_classes(dataset: Dataset) -> list[str]:
    """A data set's class names: those that it declares, or else those of its labels."""
    if dataset.classes:
        return list(dataset.classes)
    return sorted({name for frame in dataset.frames() for name in frame.names})


class Labels:
    """A data set's labels as indices into a model's `classes`.

    Args:
        renames: the data set's name -> the model's, or None to leave the class out.
    """

    def __init__(
        self,
        dataset: Dataset,
        classes: Sequence[str],
        renames: Mapping[str, str | None] | None = None,
    ) -> None:
        self.dataset, self.classes, self.renames = dataset, list(classes), renames or {}
        self.frames = dataset.frames()
        if not self.frames:
            raise SfodError("The data set holds no labelled image.")
        self.counts = Counter(name for frame in self.frames for name in frame.names)
        names = {*self.counts, *dataset.mask_values.values()} - {ANY_CLASS}
        self._matches = {name: self._match(name) for name in sorted(names)}
        left_out = [name for name, match in self._matches.items() if match is None]
        excused = [*dataset.optional, *self.renames]
        unknown = [name for name in left_out if find_class(name, excused) is None]
        if unknown or (left_out and len(left_out) == len(names)):
            first = (unknown or left_out)[0]
            raise SfodError(
                f"The data set has classes that the model lacks: {some(unknown or left_out, 20)}.\n"
                f"The model's classes: {some(classes, 100)}.\n"
                f'Map each with SFOD.CLASS_MAP "{{{first}: {classes[0]}}}", or leave it out with '
                f'"{{{first}: null}}".'
            )
        if left_out:
            logger.info("Leaving out classes that the model lacks: %s.", ", ".join(left_out))

    def _match(self, name: str) -> tuple[int, int] | None:
        """The model's class for `name`, and the kind that it forces on a box."""
        if renamed := _spelled_like(name, self.renames):
            (new,) = renamed
            index = None if new is None else find_class(new, self.classes)
            if new is not None and index is None:
                raise SfodError(
                    f"SFOD.CLASS_MAP maps '{name}' to '{new}', but the model's classes are "
                    f"{some(self.classes, 100)}."
                )
            return None if index is None else (index, OBJECT)
        for other, kind in [(name, OBJECT), *_spelled_like(name, self.dataset.fallbacks)]:
            if (index := find_class(other, self.classes)) is not None:
                return index, kind
        return None

    def find(self, name: str) -> int | None:
        """The model's class that a predicted class name stands for, if there is one."""
        match = self._match(name)
        return match[0] if match and match[1] == OBJECT else None

    @cached_property
    def scored(self) -> list[int]:
        """The model's classes that the data set's protocol scores."""
        unscored = {find_class(name, self.classes) for name in self.dataset.unscored}
        return [index for index in range(len(self.classes)) if index not in unscored]

    def require_objects(self) -> None:
        """Raise if no label counts, so that there is nothing to score or to learn."""
        if self.dataset.task != "detection":
            return
        ignored = False
        for frame in self.frames:
            _, classes, kinds = self.boxes(frame)
            if np.isin(classes[kinds == OBJECT], self.scored).any():
                return
            ignored = ignored or bool((kinds != OBJECT).any())
        if ignored:
            raise SfodError(
                "Every box of the data set is a crowd, or is marked as difficult or ignored, so "
                "none would count. In COCO JSON, an object needs `iscrowd: 0`."
            )
        raise SfodError("The data set has no box in any of the model's scored classes.")

    def boxes(self, frame: Frame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Corners [n, 4], classes [n] and kinds [n]. Class -1 is a region ignored for all."""
        matches = [(-1, CROWD) if n == ANY_CLASS else self._matches[n] for n in frame.names]
        kept = np.array([match is not None for match in matches], bool)
        classes, kinds = np.array([m for m in matches if m], np.int64).reshape(-1, 2).T
        return frame.boxes[kept], classes, np.where(kinds == OBJECT, frame.kinds[kept], kinds)

    def label(self, frame: Frame) -> int:
        """An image's class, or -1 if its class is left out."""
        match = self._matches[frame.names[0]]
        return -1 if match is None else match[0]

    def mask(self, frame: Frame) -> np.ndarray:
        """[H, W] classes, VOID where a pixel has none."""
        assert frame.mask is not None
        values = read_mask(frame.mask)
        if not self.dataset.mask_values:
            wrong = values[(values >= len(self.classes)) & (values != VOID)]
            if len(wrong):
                raise SfodError(
                    f"{frame.mask} holds the value {wrong[0]}, but the model has "
                    f"{len(self.classes)} classes, and void is {VOID}."
                )
            return values
        table = np.full(max(values.max(), *self.dataset.mask_values) + 1, VOID)
        for value, name in self.dataset.mask_values.items():
            if match := self._matches[name]:
                table[value] = match[0]
        return table[values]
