"""KITTI's object benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from sfod.data.dataset import (
    ANY_CLASS,
    DIFFICULT,
    OBJECT,
    Box,
    Dataset,
    Frame,
    download_advice,
    require,
)
from sfod.data.images import list_files, list_images
from sfod.data.readers.parsing import reading, text_lines
from sfod.errors import SfodError, some


class Kitti(Dataset):
    """As in KITTI's own scoring, vans and sitting people are neither hits nor false alarms.

    Args:
        root: the folder that holds `image_2` and `label_2`.
    """

    classes = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
    optional = classes
    clipped = True
    fallbacks: ClassVar[Mapping[str, tuple[str, int]]] = {
        "Van": ("car", DIFFICULT),
        "Person_sitting": ("person", DIFFICULT),
        "Tram": ("train", OBJECT),
    }

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)

    def files(self) -> list[str]:
        advice = download_advice("data_object_image_2.zip")
        return [str(p) for p in list_images(require(self.root / "image_2", "KITTI images", advice))]

    def frames(self) -> list[Frame]:
        files = self.files()
        stems = {Path(name).stem for name in files}
        if stray := [p for p in list_files(self.root / "label_2", [".txt"]) if p.stem not in stems]:
            raise SfodError(f"No image in {self.root / 'image_2'} is named like {some(stray, 3)}.")
        return [Frame.of(name, self._boxes(Path(name).stem)) for name in files]

    def _boxes(self, stem: str) -> list[Box]:
        advice = download_advice("data_object_label_2.zip")
        path = require(self.root / "label_2" / f"{stem}.txt", "KITTI labels", advice)
        boxes: list[Box] = []
        for place, fields in text_lines(path):
            with reading(place, "KITTI text"):
                if len(fields) not in (15, 16):
                    raise ValueError(f"it has {len(fields)} fields, not 15")
                name = ANY_CLASS if fields[0].lower() == "dontcare" else fields[0]
                boxes.append(([float(value) for value in fields[4:8]], name, OBJECT))
        return boxes
