"""Cityscapes and Foggy Cityscapes."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from sfod.data.cache import cached
from sfod.data.dataset import CROWD, OBJECT, Box, Dataset, Frame, download_advice, require
from sfod.data.images import list_images, read_mask
from sfod.errors import SfodError
from sfod.progress import track

THINGS = {
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
STUFF = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
}
FOG_LEVELS = ("0.005", "0.01", "0.02")


class Cityscapes(Dataset):
    """Boxes are the tight boxes of the instance masks; a group of objects is a crowd.

    Args:
        root: the folder that holds `gtFine` and `leftImg8bit` or `leftImg8bit_foggy`.
        fog: None for clear images, one of FOG_LEVELS, or "all".
    """

    classes = optional = tuple(THINGS.values())

    def __init__(self, root: Path, split: str, fog: str | None = None) -> None:
        self.root, self.split, self.fog = root, split, fog

    def files(self) -> list[str]:
        folder, archive = "leftImg8bit", "leftImg8bit_trainvaltest.zip"
        endings: tuple[str, ...] = ("_leftImg8bit.png",)
        if self.fog:
            folder, archive = "leftImg8bit_foggy", "leftImg8bit_trainvaltest_foggy.zip"
            levels = FOG_LEVELS if self.fog == "all" else (self.fog,)
            endings = tuple(f"_leftImg8bit_foggy_beta_{level}.png" for level in levels)
        path = self.root / folder / self.split
        require(path, f"the Cityscapes {self.split} images", download_advice(archive))
        images = [str(image) for image in list_images(path)]
        for ending in endings:
            if not any(name.endswith(ending) for name in images):
                raise SfodError(f"No *{ending} in {path.absolute()}.\n{download_advice(archive)}")
        return [name for name in images if name.endswith(endings)]

    def _label_files(self, kind: str) -> dict[str, Path]:
        """Each image's label file. A foggy frame has its clear twin's."""
        labels = {}
        for name in self.files():
            image = Path(name)
            frame = image.name.split("_leftImg8bit")[0]
            path = self.root / "gtFine" / self.split / image.parent.name
            advice = download_advice("gtFine_trainvaltest.zip")
            labels[name] = require(path / f"{frame}_gtFine_{kind}.png", "Cityscapes labels", advice)
        return labels

    def frames(self) -> list[Frame]:
        labels = self._label_files("instanceIds")
        masks = sorted(set(labels.values()))

        def read() -> list[Frame]:
            with ThreadPoolExecutor() as pool:
                return list(track(pool.map(_read_instances, masks), "Reading masks", len(masks)))

        by_mask = dict(zip(masks, cached("cityscapes", masks, read)))
        return [replace(by_mask[mask], file_name=name) for name, mask in labels.items()]


def _read_instances(path: Path) -> Frame:
    values = read_mask(path)
    ys, xs = np.nonzero(values >= min(THINGS))
    ids = values[ys, xs]
    boxes: list[Box] = []
    for value in np.unique(ids).tolist():
        label, kind = (value // 1000, OBJECT) if value >= 1000 else (value, CROWD)
        if label in THINGS:
            x, y = xs[ids == value], ys[ids == value]
            boxes.append(((x.min(), y.min(), x.max() + 1, y.max() + 1), THINGS[label], kind))
    return Frame.of(path, boxes, size=(values.shape[0], values.shape[1]))


class CityscapesSegmentation(Cityscapes):
    """The 19 scored classes of each pixel."""

    task = "segmentation"
    mask_values: ClassVar[Mapping[int, str]] = STUFF | THINGS
    classes = optional = tuple(mask_values.values())

    def frames(self) -> list[Frame]:
        return [Frame(name, mask=str(mask)) for name, mask in self._label_files("labelIds").items()]
