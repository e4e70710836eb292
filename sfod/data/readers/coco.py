"""COCO JSON."""

from collections import defaultdict
from pathlib import Path, PureWindowsPath

from sfod.data.dataset import CROWD, OBJECT, Box, Dataset, Frame
from sfod.data.readers.common import reading
from sfod.errors import SfodError
from sfod.files import read_json


class Coco(Dataset):
    """A COCO annotation file. Ids may be any numbers or strings.

    Args:
        images: the folder that `file_name`s start from. By default it is looked for beside the
            file and beside the file's folder.

    Attributes:
        categories: category id, as text -> name.
    """

    def __init__(self, labels: str | Path, images: str | Path | None = None) -> None:
        self.labels = Path(labels)
        self.content = read_json(self.labels)
        with reading(self.labels, "COCO JSON"):
            self.categories = {
                str(category["id"]): str(category["name"]).strip()
                for category in self.content.get("categories", ())
            }
            self.names = [image["file_name"].replace("\\", "/") for image in self.content["images"]]
        self.classes = list(dict.fromkeys(self.categories.values()))
        self.images = Path(images) if images else self._find_images()

    def _find_images(self) -> Path:
        here = self.labels.absolute().parent
        stem = self.labels.stem
        splits = (stem, stem.split("_")[-1], f"images/{stem}", f"images/{stem.split('_')[-1]}")
        folders = [
            base / sub for base in (here, here.parent) for sub in (*splits, "", "images", "data")
        ]
        sample = self.names[:: max(len(self.names) // 8, 1)]
        for strip in (False, True):  # labelling tools write paths of their own machine
            for folder in folders:
                if any(
                    (folder / (PureWindowsPath(n).name if strip else n)).is_file() for n in sample
                ):
                    self.names = [PureWindowsPath(n).name if strip else n for n in self.names]
                    return folder
        return here

    def files(self) -> list[str]:
        return [str(self.images / name) for name in self.names]

    def frames(self) -> list[Frame]:
        boxes: dict[str, list[Box]] = defaultdict(list)
        with reading(self.labels, "COCO JSON"):
            for label in self.content["annotations"]:
                x, y, width, height = map(float, label["bbox"])
                if str(label["category_id"]) not in self.categories:
                    raise ValueError(f"category {label['category_id']} is not among its categories")
                name = self.categories[str(label["category_id"])]
                kind = CROWD if int(label.get("iscrowd") or 0) else OBJECT
                boxes[str(label["image_id"])].append(((x, y, x + width, y + height), name, kind))
            ids = [image["id"] for image in self.content["images"]]
        known = set(map(str, ids))
        if len(known) < len(ids):
            raise SfodError(f"{self.labels} gives one id to two images.")
        if stray := sorted(set(boxes) - known):
            raise SfodError(f"{self.labels} has boxes for image id {stray[0]}, but no such image.")
        return [Frame.of(name, boxes[str(i)], i) for name, i in zip(self.files(), ids)]
