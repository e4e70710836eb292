"""What every reader gives: file names and, separately, labelled frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from detectron2.structures import BoxMode

from sfod.errors import SfodError

ANY_CLASS = "*"  # names a region that is ignored for every class

# How a box counts. Neither a crowd nor a difficult object is ever missed; a crowd also excuses
# any number of detections inside it.
OBJECT, CROWD, DIFFICULT = 0, 1, 2

Box = tuple[Sequence[float], str, int]  # corners, class name, kind


@dataclass(slots=True)
class Frame:
    """One image and its labels.

    Attributes:
        boxes: [n, 4] corners x1, y1, x2, y2 in pixels, the far edges exclusive.
        names: the class of each box; for classification, the image's one class.
        kinds: [n] of OBJECT, CROWD or DIFFICULT.
        mask: for segmentation, the file that holds each pixel's class.
        image_id: the label file's own id, if it has one.
        size: the height and width of the image that was labelled, if the label file states them.
    """

    file_name: str
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    names: Sequence[str] = ()
    kinds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))
    mask: str | None = None
    image_id: int | str | None = None
    size: tuple[int, int] | None = None

    @classmethod
    def of(
        cls,
        file_name: str | Path,
        boxes: Iterable[Box],
        image_id: Any = None,
        size: tuple[int, int] | None = None,
    ) -> "Frame":
        """A detection frame from (corners, class name, kind) triples."""
        corners, names, kinds = tuple(zip(*boxes)) or ((), (), ())
        array = np.array(corners, float).reshape(len(names), 4)
        if not np.isfinite(array).all() or (array[:, 2:] < array[:, :2]).any():
            raise SfodError(f"A box of {file_name} has a negative size or is not a number.")
        return cls(str(file_name), array, names, np.array(kinds, np.int8), None, image_id, size)


def stated_size(record: Mapping[str, Any]) -> tuple[int, int] | None:
    """A label record's `height` and `width`. Tools that do not know them write 0, or nothing."""
    height, width = (round(float(record.get(side) or 0)) for side in ("height", "width"))
    return (height, width) if height > 0 and width > 0 else None


class Dataset:
    """Images, with labels that are read only on request.

    Adaptation calls `files` alone, so it cannot see a label.

    Attributes:
        classes: the class names in the data set's own order, where it has one.
        optional: names that may be left out without asking when the model lacks them.
        fallbacks: name -> (class, kind) that it counts as when the model lacks the name itself.
        unscored: classes that the data set's protocol leaves out of the score.
        mask_values: for segmentation, pixel value -> class name. Empty: values index the model's
            classes.
        clipped: whether the format keeps every box inside its image.
    """

    task: str = "detection"
    classes: Sequence[str] = ()
    optional: Sequence[str] = ()
    fallbacks: ClassVar[Mapping[str, tuple[str, int]]] = {}
    unscored: Sequence[str] = ()
    mask_values: ClassVar[Mapping[int, str]] = {}
    clipped: ClassVar[bool] = False

    def files(self) -> list[str]:
        """The image files."""
        return [frame.file_name for frame in self.frames()]

    def frames(self) -> list[Frame]:
        """The labelled images, those without objects included."""
        raise NotImplementedError


class DictDataset(Dataset):
    """detectron2's dataset dicts. An annotation has a `category` name or a `category_id`."""

    def __init__(self, dicts: Sequence[Mapping[str, Any]], classes: Sequence[str] = ()) -> None:
        self.dicts, self.classes = dicts, classes
        if dicts and "annotations" not in dicts[0]:
            kinds = {"sem_seg_file_name": "segmentation", "category": "classification"}
            self.task = next((task for key, task in kinds.items() if key in dicts[0]), self.task)

    def files(self) -> list[str]:
        return [str(record["file_name"]) for record in self.dicts]

    def frames(self) -> list[Frame]:
        if not any({"annotations", "sem_seg_file_name", "category"} & set(r) for r in self.dicts):
            raise SfodError("This data set lists images only. It has no labels to read.")
        return [self._frame(record) for record in self.dicts]

    def _frame(self, record: Mapping[str, Any]) -> Frame:
        if self.task == "classification":
            return Frame(str(record["file_name"]), names=(record["category"],))
        boxes = map(self._box, record.get("annotations", ()))
        frame = Frame.of(record["file_name"], boxes, record.get("image_id"), stated_size(record))
        frame.mask = record.get("sem_seg_file_name")
        return frame

    def _box(self, box: Mapping[str, Any]) -> Box:
        if "category" not in box and not self.classes:
            raise SfodError("Give each annotation a 'category' name, or set thing_classes.")
        mode = box.get("bbox_mode", BoxMode.XYXY_ABS)
        corners = BoxMode.convert([float(x) for x in box["bbox"]], mode, BoxMode.XYXY_ABS)
        name = box["category"] if "category" in box else self.classes[box["category_id"]]
        return corners, name, CROWD if box.get("iscrowd") else OBJECT


def require(path: str | Path, what: str, advice: str = "") -> Path:
    """`path`, or an error saying what was looked for and where."""
    if not (path := Path(path)).exists():
        raise SfodError(f"Cannot find {what}.\nLooked for: {path.absolute()}\n{advice}".strip())
    return path


def download_advice(archive: str) -> str:
    """What to do about a missing part of a public data set."""
    return (
        f"Unpack {archive} there, or point DETECTRON2_DATASETS at your data root "
        f"(see datasets/README.md)."
    )
