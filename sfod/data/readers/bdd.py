"""BDD100K in its 2018, 2020 and one-file-an-image releases, all of them Scalabel JSON."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from sfod.data.cache import cached
from sfod.data.dataset import (
    CROWD,
    OBJECT,
    Box,
    Dataset,
    Frame,
    download_advice,
    require,
    stated_size,
)
from sfod.data.images import SUFFIXES, list_files, list_images
from sfod.data.readers.cityscapes import THINGS
from sfod.data.readers.parsing import locate_all, reading
from sfod.errors import SfodError
from sfod.files import json_layout, read_json, stream_json
from sfod.progress import track

logger = logging.getLogger(__name__)


def entry_boxes(entry: Mapping[str, Any]) -> Iterator[tuple[Box, Mapping[str, Any]]]:
    """Each box of a Scalabel frame with its label. Scalabel's corners are inclusive."""
    labels = entry["frames"][0].get("objects") if "frames" in entry else entry.get("labels")
    for label in labels or ():
        if box := label.get("box2d"):
            flags = label.get("attributes") or {}
            kind = CROWD if flags.get("crowd") or flags.get("ignored") else OBJECT
            corners = (box["x1"], box["y1"], float(box["x2"]) + 1, float(box["y2"]) + 1)
            yield (corners, sys.intern(label["category"]), kind), label


class Scalabel(Dataset):
    """Labels for the images in one folder: a JSON list of frames, an object that holds that list
    as `frames`, or a folder with a JSON file for each image.

    Args:
        time_of_day: keep only the frames with this `timeofday`.
    """

    classes = tuple(THINGS.values())
    clipped = True
    fallbacks: ClassVar[Mapping[str, tuple[str, int]]] = {
        "van": ("car", OBJECT),
        "caravan": ("car", OBJECT),
        "other person": ("person", CROWD),
        "other vehicle": ("car", CROWD),
        "trailer": ("truck", CROWD),
    }
    optional = (
        *classes,
        *fallbacks,
        "pedestrian",
        "bike",
        "motor",
        "traffic light",
        "traffic sign",
    )

    def __init__(self, labels: Path, images: Path, time_of_day: str | None = None) -> None:
        self.labels, self.images, self.time_of_day = labels, images, time_of_day

    def files(self) -> list[str]:
        if self.time_of_day is None:
            return [str(path) for path in list_images(self.images)]
        # The time of day is stored beside the boxes, which are passed over.
        return [frame.file_name for frame in self._read(boxes=False)]

    def frames(self) -> list[Frame]:
        frames = self._read(boxes=True)
        if self.time_of_day is None and self.images.is_dir():
            listed = {os.path.basename(frame.file_name) for frame in frames}
            extra = [n for n in os.listdir(self.images) if n.endswith(".jpg") and n not in listed]
            if extra:
                logger.warning("%d images have no entry in %s.", len(extra), self.labels)
        return frames

    def _read(self, boxes: bool) -> list[Frame]:
        require(self.labels, "the BDD100K labels", download_advice("the detection labels"))
        sources = list_files(self.labels, [".json"]) if self.labels.is_dir() else [self.labels]

        def parse() -> list[Frame]:
            with reading(self.labels, "BDD100K (Scalabel) JSON"):
                return [
                    Frame.of(
                        entry_file(entry),
                        (box for box, _ in entry_boxes(entry)) if boxes else (),
                        size=stated_size(entry.get("size") or {}),
                    )
                    for entry in track(self._entries(sources), "Reading labels")
                    if self.time_of_day in (None, (entry.get("attributes") or {}).get("timeofday"))
                ]

        frames = cached(f"scalabel {self.time_of_day} {boxes}", sources, parse)
        if not frames:
            raise SfodError(f"{self.labels} lists no {self.time_of_day or 'labelled'} frame.")
        files = locate_all(self.images, [frame.file_name for frame in frames], self.labels)
        for frame, file in zip(frames, files):
            frame.file_name = file
        return frames

    def _entries(self, sources: list[Path]) -> Iterator[Mapping[str, Any]]:
        if self.labels.is_dir():
            return map(read_json, sources)
        return stream_frames(self.labels)


def stream_frames(path: Path) -> Iterator[Mapping[str, Any]]:
    """The frames of a Scalabel file, one at a time, since it may take a gigabyte."""
    return stream_json(path, "item" if json_layout(path, ["frames"]) == "list" else "frames.item")


def entry_file(entry: Mapping[str, Any]) -> str:
    """The image of a Scalabel frame. A video's frames may lie in a folder of its name."""
    name = entry["name"] if entry["name"].lower().endswith(SUFFIXES) else f"{entry['name']}.jpg"
    return f"{entry['videoName']}/{name}" if entry.get("videoName") else name


class BDD100K(Scalabel):
    """One split in BDD100K's own layout. A time of day is scored without the class train."""

    def __init__(self, root: Path, split: str, time_of_day: str | None = None) -> None:
        images = root / "images" / "100k" / split
        require(images, f"the BDD100K {split} images", download_advice("the 100K images"))
        releases = [
            root / "labels" / "det_20" / f"det_{split}.json",
            root / "labels" / f"bdd100k_labels_images_{split}.json",
            root / "labels" / "100k" / split,
        ]
        super().__init__(next(filter(Path.exists, releases), releases[0]), images, time_of_day)
        self.unscored = ("train",) if time_of_day else ()
