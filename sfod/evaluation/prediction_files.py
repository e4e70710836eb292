"""Detections in files: written as COCO JSON, read from that or from Scalabel JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from sfod.data.classes import Labels, find_class
from sfod.data.dataset import require
from sfod.data.readers.bdd import entry_boxes
from sfod.data.readers.common import reading
from sfod.errors import SfodError
from sfod.evaluation.detection import Detections, to_xywh
from sfod.files import read_json


def as_coco(
    images: Sequence[dict[str, Any]], found: Sequence[Detections], classes: Sequence[str]
) -> dict[str, Any]:
    """A COCO file whose annotations have scores. Every id counts from 1."""
    boxes = [
        {
            "image_id": image,
            "category_id": label + 1,
            "bbox": [round(x, 2) for x in box],
            "score": round(score, 5),
            "area": round(box[2] * box[3], 2),
            "iscrowd": 0,
        }
        for image, (corners, scores, labels) in enumerate(found, 1)
        for box, score, label in zip(to_xywh(corners), scores.tolist(), labels.tolist())
    ]
    return {
        "info": {"description": "Model predictions, written by sfod"},
        "images": [{"id": number, **image} for number, image in enumerate(images, 1)],
        "annotations": [{"id": number, **box} for number, box in enumerate(boxes, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
    }


def read_predictions(path: Path, labels: Labels) -> list[Detections]:
    """One `Detections` for each of the data set's frames. Images are matched by file name."""
    content = read_json(require(path, "the predictions"))
    frames: dict[str, list[int]] = defaultdict(list)  # every ending of a path -> its frames
    for index, frame in enumerate(labels.frames):
        parts = PurePath(frame.file_name).parts
        for start in range(len(parts)):
            frames[PurePath(*parts[start:]).as_posix()].append(index)
    rows: list[list[list[float]]] = [[] for _ in labels.frames]
    classes: dict[str, int | None] = {}
    with reading(path, "COCO or Scalabel JSON with scores"):
        for image, corners, name, score in _entries(content, labels):
            if len(frames[image]) != 1:
                raise SfodError(f"{path} names '{image}', which fits {len(frames[image])} frames.")
            if name not in classes:
                classes[name] = find_class(name, labels.classes)
            if (label := classes[name]) is not None:
                rows[frames[image][0]].append([*map(float, corners), float(score), label])
    if classes and all(label is None for label in classes.values()):
        raise SfodError(f"No class in {path} is among {', '.join(labels.classes)}.")
    tables = [np.array(table).reshape(-1, 6) for table in rows]
    return [Detections(table[:, :4], table[:, 4], table[:, 5].astype(int)) for table in tables]


def _entries(content: Any, labels: Labels) -> Iterator[tuple[str, Sequence[float], str, float]]:
    """Each detection's image, corners, class name and score."""
    if isinstance(content, dict):
        images = {str(image["id"]): image["file_name"] for image in content["images"]}
        names = {str(category["id"]): category["name"] for category in content["categories"]}
        content = content["annotations"]
    else:  # a bare list of COCO results uses the ids of the data set's own file
        images = {
            str(frame.image_id): PurePath(frame.file_name).as_posix() for frame in labels.frames
        }
        names = getattr(labels.dataset, "categories", {})
    for entry in content:
        if "bbox" in entry:
            x, y, width, height = entry["bbox"]
            image, name = images[str(entry["image_id"])], names[str(entry["category_id"])]
            yield image, (x, y, x + width, y + height), name, entry["score"]
        else:
            for (corners, name, _), label in entry_boxes(entry):
                yield entry["name"], corners, name, label["score"]
