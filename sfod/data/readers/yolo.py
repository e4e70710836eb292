"""YOLO text labels."""

from pathlib import Path

from sfod.config.files import read_yaml
from sfod.data.dataset import OBJECT, Box, Dataset, Frame, require
from sfod.data.images import SUFFIXES, image_size, list_files, list_images
from sfod.data.readers.common import reading, text_lines
from sfod.errors import SfodError
from sfod.files import read_text

_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")


def find_names(folder: Path) -> Path | None:
    """The file of class names for a YOLO folder: in it, in its `labels`, or up to two above."""
    folder = folder.absolute()
    places = (folder, folder / "labels", *folder.parents[:2])
    return next((p / n for p in places for n in _NAME_FILES if (p / n).is_file()), None)


class Yolo(Dataset):
    """Lines of `class cx cy w h`, or a class and polygon points, in fractions of the image.

    An image with an empty label file, or none, holds no object.

    Args:
        root: `data.yaml`, whose `val` images are read, or a folder of images, of labels or of both.
    """

    def __init__(self, root: str | Path) -> None:
        path = require(Path(root).absolute(), "the YOLO data set")
        names = path if path.is_file() else find_names(path)
        if names is None:
            raise SfodError(f"No class names for {root}. Looked for {', '.join(_NAME_FILES)}.")
        self.labels: Path | None = None
        with reading(names, "YOLO data"):
            if names.suffix in (".yaml", ".yml"):
                settings = read_yaml(names)
                listed = settings["names"]
                indexed = dict(enumerate(listed)) if isinstance(listed, list) else listed
                self.names = {int(index): str(name) for index, name in indexed.items()}
                if path in (names, names.parent) and settings.get("val"):
                    path = _validation_folder(names, settings)
            else:
                lines = filter(None, map(str.strip, read_text(names).splitlines()))
                self.names = dict(enumerate(lines))
        self.classes = [self.names[index] for index in sorted(self.names)]
        path = path.parent if path.is_file() else path
        if not list_files(path, SUFFIXES):  # a folder of labels
            self.labels = path
            path = _swap(path, "labels", "images") or path.parent / "images"
        self.images = path / "images" if (path / "images").is_dir() else path

    def files(self) -> list[str]:
        return [str(path) for path in list_images(self.images)]

    def frames(self) -> list[Frame]:
        images = list_images(self.images)
        beside = [path for path in sorted(self.images.parent.iterdir()) if path.is_dir()]
        usual = [self.labels, _swap(self.images, "images", "labels"), self.images]
        siblings = beside if self.images.name == "images" else []
        for folder in filter(None, [*usual, *siblings]):
            texts = {p.relative_to(folder).with_suffix(""): p for p in list_files(folder, [".txt"])}
            labels = [texts.get(i.relative_to(self.images).with_suffix("")) for i in images]
            if any(labels):
                return [Frame.of(i, self._boxes(label, i)) for i, label in zip(images, labels)]
        raise SfodError(f"No YOLO .txt file is named like an image in {self.images}.")

    def _boxes(self, label: Path | None, image: Path) -> list[Box]:
        if label is None:
            return []
        height, width = image_size(image)
        boxes: list[Box] = []
        for place, fields in text_lines(label):
            with reading(place, "YOLO text"):
                index, *values = map(float, fields)
                if index not in self.names:
                    raise ValueError(f"class {fields[0]} is not among the {len(self.names)} names")
                if len(values) < 4 or len(values) % 2:
                    raise ValueError("a line holds a class, then cx cy w h or polygon points")
                if max(map(abs, values)) > 1.5:
                    raise ValueError("coordinates are fractions of the image, not pixels")
            xs, ys = values[::2], values[1::2]
            if len(values) == 4:
                xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
            corners = (min(xs) * width, min(ys) * height, max(xs) * width, max(ys) * height)
            boxes.append((corners, self.names[int(index)], OBJECT))
        return boxes


def _validation_folder(file: Path, settings: dict) -> Path:
    """Exports write `val` relative to the file, to `path`, or with a stray `../` in front."""
    value = settings["val"].replace("\\", "/")
    here = file.parent
    places = (here / value.removeprefix("../"), here / (settings.get("path") or "") / value)
    found = next(filter(Path.is_dir, places), None)
    if found is None:
        raise SfodError(f"{file} gives `val: {value}`, but there is no folder at {places[0]}.")
    return found


def _swap(path: Path, old: str, new: str) -> Path | None:
    """`path` with its last folder named `old` renamed, if it has one."""
    places = [index for index, part in enumerate(path.parts) if part == old]
    return Path(*path.parts[: places[-1]], new, *path.parts[places[-1] + 1 :]) if places else None
