"""YOLO text labels, and Ultralytics' data.yaml."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sfod.config.yaml_files import read_yaml
from sfod.data.dataset import OBJECT, Box, Dataset, Frame, require
from sfod.data.images import SUFFIXES, image_size, list_files, list_images
from sfod.data.readers.parsing import listed_names, locate, reading, rename_folder, text_lines
from sfod.errors import SfodError, some

_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")

# The keys of data.yaml that may stand for each split, best first.
_SPLIT_KEYS = {
    "train": ("train",),
    "val": ("val", "validation", "test", "train"),
    "unlabelled": ("train", "val", "validation", "test"),
}


def find_names(folder: Path) -> Path | None:
    """The file of class names for a YOLO folder: in it, in its `labels`, or up to two above."""
    folder = folder.absolute()
    places = (folder, folder / "labels", *folder.parents[:2])
    return next((p / n for p in places for n in _NAME_FILES if (p / n).is_file()), None)


class Yolo(Dataset):
    """Lines of `class cx cy w h`, or a class and polygon points, in fractions of the image.

    With `kpt_shape` in data.yaml, keypoints follow each box. An image with an empty label file,
    or none, holds no object.

    Args:
        root: `data.yaml`, or a folder of images, of labels or of both.
        split: which images of data.yaml to read: "train", "val" or "unlabelled".

    Attributes:
        groups: a folder -> the images under it, whose labels lie in one parallel folder.
    """

    def __init__(self, root: str | Path, split: str = "val") -> None:
        path = require(Path(root).absolute(), "the YOLO data set")
        names = path if path.is_file() else find_names(path)
        if names is None:
            raise SfodError(f"No class names for {root}. Looked for {', '.join(_NAME_FILES)}.")
        self.labels: Path | None = None
        self.groups: dict[Path, list[Path]] = {}
        self.keypoint_values = 0
        with reading(names, "YOLO data"):
            if names.suffix.lower() in (".yaml", ".yml"):
                settings = read_yaml(names)
                self.names = _class_names(settings)
                points, values = settings.get("kpt_shape") or (0, 0)
                self.keypoint_values = int(points) * int(values)
                if path in (names, names.parent):
                    self.groups = _split_images(names, settings, split)
            else:
                self.names = dict(enumerate(listed_names(names)))
        self.classes = [self.names[index] for index in sorted(self.names)]
        if not self.groups:
            self._open_folder(path.parent if path.is_file() else path)

    def _open_folder(self, path: Path) -> None:
        if not list_files(path, SUFFIXES):  # a folder of labels
            self.labels = path
            path = rename_folder(path, "labels", "images") or path.parent / "images"
        self.groups = _folder_images(path)

    def files(self) -> list[str]:
        return [str(image) for images in self.groups.values() for image in images]

    def frames(self) -> list[Frame]:
        labels: dict[Path, Path] = {}
        for folder in self.groups:
            labels |= self._label_files(folder)
        images = [image for images in self.groups.values() for image in images]
        if not any(image in labels for image in images):
            raise SfodError(f"No YOLO .txt file is named like an image in {some(self.groups, 3)}.")
        return [Frame.of(image, self._boxes(labels.get(image), image)) for image in images]

    def _label_files(self, folder: Path) -> dict[Path, Path]:
        """Image -> label file, for every image under `folder`."""
        images = list_files(folder, SUFFIXES)
        names = [image.relative_to(folder).with_suffix("") for image in images]
        usual = [self.labels, rename_folder(folder, "images", "labels"), folder]
        beside = sorted(folder.parent.iterdir()) if folder.name == "images" else []
        for labels in filter(None, [*usual, *filter(Path.is_dir, beside)]):
            texts = {p.relative_to(labels).with_suffix(""): p for p in list_files(labels, [".txt"])}
            found = {image: texts[name] for image, name in zip(images, names) if name in texts}
            stray = sorted(filter(_holds_boxes, set(texts.values()) - set(found.values())))
            # A neighbouring folder that labels none of these images may be another data set's.
            if stray and (found or labels in usual):
                raise SfodError(
                    f"{len(stray)} YOLO label file(s) are named like no image in {folder}: "
                    f"{some(stray, 3)}.\nThe labels of a.png belong in a.txt."
                )
            if found:
                return found
        return {}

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
                if self.keypoint_values:
                    if len(values) not in (4, 4 + self.keypoint_values):
                        raise ValueError(f"kpt_shape asks for {5 + self.keypoint_values} numbers")
                    values = values[:4]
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


def _holds_boxes(path: Path) -> bool:
    """Whether a text file starts like a label file, and not like a list of names or a note."""
    with suppress(ValueError, StopIteration, SfodError):
        return len([float(field) for field in next(text_lines(path))[1]]) >= 5
    return False


def _class_names(settings: Mapping[str, Any]) -> dict[int, str]:
    """`names` is a list or a mapping. With `nc` alone, Ultralytics calls them class_0 and so on."""
    if "names" not in settings and "nc" in settings:
        return {index: f"class_{index}" for index in range(int(settings["nc"]))}
    listed = settings["names"]
    indexed = dict(enumerate(listed)) if isinstance(listed, list) else listed
    if int(settings.get("nc") or len(indexed)) != len(indexed):
        raise ValueError(f"nc is {settings['nc']}, but it has {len(indexed)} names")
    return {int(index): str(name) for index, name in indexed.items()}


def _folder_images(folder: Path) -> dict[Path, list[Path]]:
    folder = folder / "images" if (folder / "images").is_dir() else folder
    return {folder: list_images(folder)}


def _split_images(file: Path, settings: Mapping[str, Any], split: str) -> dict[Path, list[Path]]:
    """A split is a folder, a text file that lists images, or a list of those."""
    key = next((key for key in _SPLIT_KEYS[split] if settings.get(key)), None)
    if key is None:
        if any(settings.get(other) for other in _SPLIT_KEYS["unlabelled"]):
            raise SfodError(f"{file} has no `{split}` images.")
        return {}
    groups: dict[Path, list[Path]] = defaultdict(list)
    for value in settings[key] if isinstance(settings[key], list) else [settings[key]]:
        path = _find_entry(file, str(settings.get("path") or ""), str(value))
        if path.is_dir():
            for folder, images in _folder_images(path).items():
                groups[folder] += images
        else:
            for image in _listed_images(path):
                groups[image.parent].append(image)
    if not groups:
        raise SfodError(f"The `{key}` of {file} lists no image.")
    return {folder: list(dict.fromkeys(images)) for folder, images in groups.items()}


def _find_entry(file: Path, root: str, value: str) -> Path:
    """An entry is relative to `path`, which is relative to the file, to a `datasets` folder beside
    it, or to the working directory. Exports also give another machine's `path`, or a stray `../`.
    """
    here = file.parent
    base, value = Path(root.replace("\\", "/")).expanduser(), value.replace("\\", "/")
    places = [here / base / value, here / value.removeprefix("../")]
    if value.startswith("../") and base == Path():
        places.reverse()  # so that a neighbouring data set is not taken for this one
    places += [here / "datasets" / base / value, here.parent / "datasets" / base / value]
    if base != Path():
        places.append(base.absolute() / value)
    found = next(filter(Path.exists, places), None)
    if found is None:
        raise SfodError(f"{file} names `{value}`, but there is nothing at {places[0]}.")
    return Path(os.path.normpath(found))


def _listed_images(listing: Path) -> list[Path]:
    images = []
    for line in listed_names(listing):
        path = Path(locate(listing.parent, line))
        if not path.is_file() and Path(line).is_file():
            path = Path(line).absolute()
        images.append(Path(os.path.normpath(require(path, f"an image that {listing} lists"))))
    return images
