"""Detections in files: written as COCO JSON, read from that or from Scalabel JSON."""

import json
import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sfod.data.classes import Labels
from sfod.data.dataset import Frame, require, stated_size
from sfod.data.images import image_size
from sfod.data.readers.bdd import entry_boxes, entry_file, stream_frames
from sfod.data.readers.parsing import as_id, path_endings, reading
from sfod.errors import SfodError, some
from sfod.evaluation.detection import Detections, to_xywh
from sfod.files import atomic_write, json_layout, stream_json

logger = logging.getLogger(__name__)

_FORMATS = "COCO or Scalabel JSON with scores"

# An image's index among the data set's frames, corners, a class name and a score.
_Entry = tuple[int, Sequence[float], str, float]


def write_coco(
    path: Path,
    images: Sequence[dict[str, Any]],
    found: Sequence[Detections],
    classes: Sequence[str],
    as_labels: bool = False,
) -> None:
    """Write a COCO file whose ids count from 1. It is streamed, as a video has millions of boxes.

    Args:
        as_labels: leave out the scores, for a labelling tool to open.
    """
    description = "Model-labelled boxes to correct" if as_labels else "Model predictions"
    head = {
        "info": {"description": f"{description}, written by sfod"},
        "licenses": [],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
        "images": [{"id": number, **image} for number, image in enumerate(images, 1)],
    }
    boxes = (
        {
            "image_id": image,
            "category_id": label + 1,
            "bbox": [round(x, 2) for x in box],
            "area": round(box[2] * box[3], 2),
            "iscrowd": 0,
            **({"segmentation": []} if as_labels else {"score": round(score, 5)}),
        }
        for image, (corners, scores, labels) in enumerate(found, 1)
        for box, score, label in zip(to_xywh(corners), scores.tolist(), labels.tolist())
    )
    with atomic_write(path) as file:
        file.write(f'{json.dumps(head).removesuffix("}")}, "annotations": ['.encode())
        for number, box in enumerate(boxes, 1):
            separator = "," if number > 1 else ""
            file.write(f"{separator}\n{json.dumps({'id': number, **box})}".encode())
        file.write(b"]}\n")


class _FrameFinder:
    """Finds the frame that a file of predictions means, by the longest end of its path.

    Args:
        others_allowed: whether the file may name images that are no frames. Their index is -1.

    Attributes:
        named: the frames that were found so far, each with its name in the file.
    """

    def __init__(self, path: Path, frames: Sequence[Frame], others_allowed: bool = False) -> None:
        self.path, self.frames, self.others_allowed = path, frames, others_allowed
        self._by_ending: dict[str, list[int]] = defaultdict(list)
        for index, frame in enumerate(frames):
            for ending in path_endings(frame.file_name):
                self._by_ending[ending].append(index)
        self.named: dict[int, str] = {}

    def __call__(self, name: str, size: tuple[int, int] | None) -> int:
        fitting = next(filter(None, map(self._by_ending.get, path_endings(name))), [])
        if not fitting and self.others_allowed:
            return -1
        if len(fitting) != 1:
            raise SfodError(f"{self.path} names '{name}', which fits {len(fitting)} frames.")
        (index,) = fitting
        frame = self.frames[index]
        if (other := self.named.setdefault(index, name)) != name:
            raise SfodError(f"{self.path} names '{other}' and '{name}', which fit the same frame.")
        own = frame.size
        if size and own is None and Path(frame.file_name).exists():
            own = image_size(frame.file_name)
        if size and own and size != own:
            raise SfodError(
                f"{frame.file_name} is {own[1]}×{own[0]}, but the predictions in {self.path} are "
                f"for {size[1]}×{size[0]}."
            )
        return index


def read_predictions(path: Path, labels: Labels) -> list[Detections]:
    """One `Detections` for each of the data set's frames. Images are matched by file name."""
    rows = [array("d") for _ in labels.frames]
    classes: dict[str, int | None] = {}
    categories = getattr(labels.dataset, "categories", {})
    with reading(require(path, "the predictions"), _FORMATS):
        for index, corners, name, score in _entries(_FrameFinder(path, labels.frames), categories):
            if name not in classes:
                classes[name] = labels.find(name)
            if (label := classes[name]) is not None:
                rows[index].extend([*map(float, corners), float(score), label])
    unknown = [name for name, label in classes.items() if label is None]
    if unknown and len(unknown) == len(classes):
        raise SfodError(f"No class in {path} is among {some(labels.classes, 100)}.")
    if unknown:
        logger.warning("Not scoring predicted classes that the labels lack: %s.", some(unknown, 20))
    return [Detections(x[:, :4], x[:, 4], x[:, 5].astype(int)) for x in _tables(path, rows)]


def read_predictions_by_file(
    path: Path, files: Sequence[str]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The predicted classes' names, and the detections on those of `files` that the file lists.

    Each image's are rows [n, 6] of x1, y1, x2, y2, score and class.
    """
    files = list(dict.fromkeys(files))
    find = _FrameFinder(path, [Frame(file) for file in files], others_allowed=True)
    rows, classes = [array("d") for _ in files], dict[str, int]()
    with reading(require(path, "the predictions"), f"{_FORMATS} and file names"):
        for index, corners, name, score in _entries(find, {}):
            if index >= 0:
                label = classes.setdefault(name, len(classes))
                rows[index].extend([*map(float, corners), float(score), label])
    tables = _tables(path, rows)
    return list(classes), {files[index]: tables[index] for index in find.named}


def _tables(path: Path, rows: Sequence[array]) -> list[np.ndarray]:
    tables = [np.array(table).reshape(-1, 6) for table in rows]
    if not all(np.isfinite(x).all() and (x[:, 2:4] >= x[:, :2]).all() for x in tables):
        raise SfodError(f"A box in {path} has a negative size or is not a number.")
    return tables


def _entries(find: _FrameFinder, categories: Mapping[str, str]) -> Iterator[_Entry]:
    """The file is streamed, since millions of detections would take gigabytes as dicts.

    Args:
        categories: the class names by id, for a file that lists none of its own.
    """
    path = find.path
    layout = json_layout(path, ("frames", "images", "annotations"))
    if layout is None:
        raise KeyError("annotations")
    if layout in ("images", "annotations"):
        images = {
            as_id(image["id"]): find(image["file_name"], stated_size(image))
            for image in stream_json(path, "images.item")
        }
        names = {as_id(x["id"]): str(x["name"]) for x in stream_json(path, "categories.item")}
        entries = stream_json(path, "annotations.item")
    else:  # a bare list of COCO results uses the ids of the data set's own file
        images = {as_id(frame.image_id): index for index, frame in enumerate(find.frames)}
        names, entries = dict(categories), stream_frames(path)
    for entry in entries:
        if "bbox" in entry:
            x, y, width, height = map(float, entry["bbox"])
            index, name = images[as_id(entry["image_id"])], names[as_id(entry["category_id"])]
            yield index, (x, y, x + width, y + height), name, entry["score"]
        elif (boxes := list(entry_boxes(entry))) or find.others_allowed:
            index = find(entry_file(entry), stated_size(entry.get("size") or {}))
            for (corners, name, _), label in boxes:
                yield index, corners, name, label["score"]
