"""The images on which two detectors differ most, for the report's viewer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from sfod.data.images import read_image
from sfod.evaluation import Detections
from sfod.evaluation.matching import overlaps
from sfod.modeling.boxes import MATCH_IOU
from sfod.report.drawing import to_picture
from sfod.verdict import Predictions

_SHOWN_IMAGES = 12
_MAX_SIDE = 1600


@dataclass
class Differences:
    """What the viewer shows.

    Attributes:
        images: each one's `name` and `size`, and the `source` and `adapted` model's boxes as rows
            of x1, y1, x2, y2, class, score, and the other model's score for the same object.
        pictures: each one's pixels.
        threshold: where the slider starts.
    """

    images: list[dict[str, Any]]
    pictures: list[Image.Image]
    classes: Sequence[str]
    threshold: float


def with_other_scores(own: Detections, other: Detections) -> np.ndarray:
    """Rows [n, 7] of `own` corners, class and score, and the best score of a matching `other`."""
    same = (overlaps(own.boxes, other.boxes) >= MATCH_IOU) & (own.classes[:, None] == other.classes)
    other_scores = (same * other.scores).max(axis=1, initial=0)
    return np.column_stack([own.boxes, own.classes, own.scores, other_scores])


def differences(cfg: CfgNode, found: Predictions, classes: Sequence[str]) -> Differences:
    """The images with the most gained and lost boxes at `SFOD.OPERATING_THRESHOLD`, most first."""
    threshold = cfg.SFOD.OPERATING_THRESHOLD

    def tables(index: int) -> dict[str, np.ndarray]:
        source, adapted = found.source[index], found.adapted[index]
        return {
            "source": with_other_scores(source, adapted),
            "adapted": with_other_scores(adapted, source),
        }

    def changes(index: int) -> int:
        rows = np.concatenate(list(tables(index).values()))
        return int(((rows[:, 5] >= threshold) & (rows[:, 6] < threshold)).sum())

    shown = Differences([], [], classes, threshold)
    for index in sorted(range(len(found.files)), key=changes, reverse=True)[:_SHOWN_IMAGES]:
        picture = to_picture(read_image(found.files[index], cfg.SFOD.PIXEL_RANGE))
        boxes = {role: table.round(3).tolist() for role, table in tables(index).items()}
        shown.images.append({"name": Path(found.files[index]).name, "size": picture.size, **boxes})
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        shown.pictures.append(picture)
    return shown
