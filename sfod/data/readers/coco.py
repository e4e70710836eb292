"""COCO JSON."""

from collections import defaultdict
from pathlib import Path

from sfod.data.dataset import CROWD, OBJECT, Box, Dataset, Frame, stated_size
from sfod.data.readers.parsing import as_id, locate, locate_all, reading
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
                as_id(category["id"]): str(category["name"]).strip()
                for category in self.content.get("categories", ())
            }
            if len(self.categories) < len(self.content.get("categories", ())):
                raise ValueError("it gives one id to two categories")
            self.names = [str(image["file_name"]) for image in self.content["images"]]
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
        for folder in folders:
            if any((folder / name.replace("\\", "/")).is_file() for name in sample):
                return folder
        for folder in folders:
            if any(Path(locate(folder, name)).is_file() for name in sample):
                return folder
        return here

    def files(self) -> list[str]:
        return locate_all(self.images, self.names, self.labels)

    def frames(self) -> list[Frame]:
        boxes: dict[str, list[Box]] = defaultdict(list)
        with reading(self.labels, "COCO JSON"):
            for label in self.content["annotations"]:
                x, y, width, height = map(float, label["bbox"])
                if (name := self.categories.get(as_id(label["category_id"]))) is None:
                    raise ValueError(f"category {label['category_id']} is not among its categories")
                kind = CROWD if float(label.get("iscrowd") or 0) else OBJECT
                boxes[as_id(label["image_id"])].append(((x, y, x + width, y + height), name, kind))
            ids = [as_id(image["id"]) for image in self.content["images"]]
            sizes = [stated_size(image) for image in self.content["images"]]
        if len(set(ids)) < len(ids):
            raise SfodError(f"{self.labels} gives one id to two images.")
        if stray := sorted(set(boxes) - set(ids)):
            raise SfodError(f"{self.labels} has boxes for image id {stray[0]}, but no such image.")
        return [
            Frame.of(file, boxes[i], i, size) for file, i, size in zip(self.files(), ids, sizes)
        ]
