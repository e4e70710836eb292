"""Labelled frames from which tools/hard_targets.py builds its targets: generated, or real."""

import copy
import json
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from sfod.data import Frame, open_dataset
from sfod.data.readers.cityscapes import THINGS
from sfod.demo.scenes import Scene, add_objects, draw_street, photograph

_CAMERAS = 5
_CAR = 26  # its Cityscapes label id


class Shot(NamedTuple):
    """An image [H, W, 3] in BGR, and the corners and class name of each of its objects."""

    pixels: np.ndarray
    objects: list[tuple[list[float], str]]


class Footage:
    """Frames of the domain that a detector was trained on. `split` is "train" or "val"."""

    def ordinary(self, split: str, only_cars: bool = False) -> Iterator[Shot]:
        """Frames of different scenes, with objects."""
        raise NotImplementedError

    def empty(self, split: str) -> Iterator[Shot]:
        """Frames of different scenes, without objects."""
        raise NotImplementedError

    def fixed_cameras(self, split: str, period: int) -> Iterator[Shot]:
        """Frames of five views that both splits share. One frame in `period` holds objects."""
        raise NotImplementedError


def _random(split: str) -> np.random.Generator:
    return np.random.default_rng(list(split.encode()))


def with_sensor_noise(shot: Shot, random: np.random.Generator) -> Shot:
    """The same frame a moment later: other noise, and slightly other exposure."""
    pixels = shot.pixels * random.uniform(0.97, 1.03) + random.normal(0, 2, shot.pixels.shape)
    return Shot(pixels.clip(0, 255).astype(np.uint8), shot.objects)


class Generated(Footage):
    """The demo's clear scenes."""

    @staticmethod
    def _shoot(scene: Scene) -> Shot:
        objects = []
        for value in np.unique(scene.ids[scene.ids >= 1000]).tolist():
            x, y, width, height = cv2.boundingRect((scene.ids == value).astype(np.uint8))
            objects.append(([float(x), y, x + width, y + height], THINGS[value // 1000]))
        return Shot(photograph(scene.pixels, scene.random), objects)

    def ordinary(self, split: str, only_cars: bool = False) -> Iterator[Shot]:
        random = _random(split)
        while True:
            yield self._shoot(add_objects(draw_street(random), _CAR if only_cars else None))

    def empty(self, split: str) -> Iterator[Shot]:
        random = _random(split)
        while True:
            yield self._shoot(draw_street(random))

    def fixed_cameras(self, split: str, period: int) -> Iterator[Shot]:
        views = [draw_street(np.random.default_rng(camera)) for camera in range(_CAMERAS)]
        random = _random(split)
        for index in count():
            scene = copy.deepcopy(views[index % _CAMERAS])
            scene.random = random
            yield self._shoot(scene if index % period else add_objects(scene))


class Real(Footage):
    """The benchmark's daytime frames. Its empty frames are crops of sky, trees and buildings, and
    its fixed cameras are such crops with the objects of other frames pasted in."""

    @staticmethod
    def _frames(split: str) -> list[Frame]:
        return open_dataset(f"bdd100k_daytime_{split}").frames()

    @staticmethod
    def _shoot(frame: Frame) -> Shot:
        pixels = np.asarray(cv2.imread(frame.file_name))
        return Shot(pixels, list(zip(frame.boxes.tolist(), frame.names)))

    def ordinary(self, split: str, only_cars: bool = False) -> Iterator[Shot]:
        for frame in self._frames(split):
            if not only_cars or set(frame.names) == {"car"}:
                yield self._shoot(frame)

    def empty(self, split: str) -> Iterator[Shot]:
        for pixels, objects in self.ordinary(split):
            height, width = pixels.shape[:2]
            if all(corners[1] > 0.4 * height for corners, _ in objects):
                top = pixels[: int(0.4 * height), int(0.3 * width) : int(0.7 * width)]
                yield Shot(cv2.resize(top, (width, height)), [])

    def fixed_cameras(self, split: str, period: int) -> Iterator[Shot]:
        views = [shot.pixels for shot, _ in zip(self.empty("train"), range(_CAMERAS))]
        donors, random = self.ordinary(split), _random(split)
        for index in count():
            pixels, objects = views[index % _CAMERAS].copy(), list[tuple[list[float], str]]()
            if index % period == 0:
                donor, objects = next(donors)
                for corners, _ in objects:
                    x1, y1, x2, y2 = (max(round(x), 0) for x in np.add(corners, [-4, -4, 4, 4]))
                    pixels[y1:y2, x1:x2] = donor[y1:y2, x1:x2]
            yield with_sensor_noise(Shot(pixels, objects), random)


def write_coco(folder: Path, shots: Iterable[Shot]) -> None:
    """Write `folder/images` and, last, `folder/labels.json`."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, annotations, categories = [], [], dict[str, int]()
    for number, (pixels, objects) in enumerate(shots):
        cv2.imwrite(str(folder / "images" / f"{number:04}.jpg"), pixels)
        images.append({"id": number, "file_name": f"{number:04}.jpg"})
        for (x1, y1, x2, y2), name in objects:
            category = categories.setdefault(name, len(categories))
            box = [x1, y1, x2 - x1, y2 - y1]
            annotations.append({"image_id": number, "category_id": category, "bbox": box})
    named = [{"id": number, "name": name} for name, number in categories.items()]
    content = {"images": images, "annotations": annotations, "categories": named}
    (folder / "labels.json").write_text(json.dumps(content))
