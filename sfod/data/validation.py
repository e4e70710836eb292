"""Finding labels that disagree with their images, and would make a score wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from sfod.data.dataset import Dataset, Frame, require
from sfod.data.images import UnreadableImage, image_size
from sfod.errors import SfodError, some
from sfod.progress import track

_OVERHANG = 0.05  # of an image's side: how far rounding and sloppy drawing take a box beyond it


def _overhanging(frame: Frame, size: np.ndarray) -> int:
    margin = _OVERHANG * size + 1
    beyond = (frame.boxes[:, :2] < -margin) | (frame.boxes[:, 2:] > size + margin)
    return int(beyond.any(axis=1).sum())


def disagreement(dataset: Dataset, frame: Frame) -> str | None:
    """How a frame's labels show that they were made for another image, if they do."""
    height, width = image_size(frame.file_name)
    image = f"{frame.file_name} is {width}×{height}"
    stated = image_size(frame.mask) if frame.mask else frame.size
    if stated and stated != (height, width):
        rotated = " Were they made before its EXIF rotation?" if stated == (width, height) else ""
        return f"{image}, but its labels are for {stated[1]}×{stated[0]}.{rotated}"
    size = np.array([width, height])
    outside = int(((frame.boxes[:, :2] > size) | (frame.boxes[:, 2:] < 0)).any(axis=1).sum())
    if count := _overhanging(frame, size) if dataset.clipped else outside:
        return f"{image}, but has {count} box(es) outside it."
    return None


def check_labels(dataset: Dataset, frames: Sequence[Frame], need_images: bool = True) -> None:
    """Raise if the labels disagree with the images' headers.

    Args:
        need_images: whether a missing or unreadable image is an error. If not, it is passed over.
    """
    problems = list(dataset_errors(frames))
    for frame in track(frames, "Checking labels"):
        if need_images:
            require(frame.file_name, "an image that the labels name")
        try:
            if problem := disagreement(dataset, frame):
                problems.append(problem)
        except UnreadableImage:
            if need_images:
                raise
    if problems:
        more = f"\n`sfod check` lists {len(problems) - 1} more." if len(problems) > 1 else ""
        raise SfodError(f"The labels do not fit their images.\n{problems[0]}{more}")


def dataset_errors(frames: Sequence[Frame]) -> Iterator[str]:
    """What is wrong with the labels as a whole."""
    corners = [frame.boxes.max() for frame in frames if len(frame.boxes)]
    if corners and max(corners) <= 2:
        yield "No box reaches beyond 2 pixels. This format takes pixels, not fractions."


def box_defects(frame: Frame) -> Iterator[str]:
    """Boxes that are scored as they are, though no detector can be expected to match them."""
    height, width = image_size(frame.file_name)
    size = np.array([width, height])
    sides = frame.boxes[:, 2:].clip(0, size) - frame.boxes[:, :2].clip(0, size)
    if count := int((sides <= 0).any(axis=1).sum()):
        yield f"{frame.file_name} has {count} box(es) without area inside its {width}×{height}."
    elif count := _overhanging(frame, size):
        yield f"{frame.file_name} has {count} box(es) that reach far beyond its {width}×{height}."
    distinct = set(zip(map(tuple, frame.boxes.tolist()), frame.names))
    if count := len(frame.boxes) - len(distinct):
        yield f"{frame.file_name} has {count} box(es) that repeat another."


def repeated_images(frames: Sequence[Frame]) -> Iterator[str]:
    """Images that the labels list several times, and that would be scored as often."""
    counts = Counter(frame.file_name for frame in frames)
    if repeated := [name for name, count in counts.items() if count > 1]:
        yield f"The labels list {len(repeated)} image(s) more than once: {some(repeated, 3)}."
