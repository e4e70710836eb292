"""Generated street scenes and their foggy twins, in Cityscapes' own layout."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

HEIGHT, WIDTH = 192, 384
_HORIZON = 70
_ROAD, _BUILDING, _VEGETATION, _SKY = 7, 11, 21, 23  # Cityscapes label ids

Colour = tuple[float, float, float]


class Scene:
    """A picture in BGR, with each pixel's Cityscapes instance id and its distance in metres."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        rows = np.arange(HEIGHT)[:, None].repeat(WIDTH, axis=1)
        ground = rows > _HORIZON
        sky, road = random.uniform((200, 160, 110), (255, 215, 180)), random.uniform(70, 125)
        self.pixels = np.where(ground[..., None], road, sky).astype(np.float32)
        self.ids = np.where(ground, _ROAD, _SKY).astype(np.uint16)
        self.depth = self.distance(rows).astype(np.float32)

    @staticmethod
    def distance(row: np.ndarray | float) -> np.ndarray:
        """To the road at a row of the picture."""
        return 1800 / np.maximum(np.subtract(row, _HORIZON), 12)

    def colour(self, low: float = 20, high: float = 235) -> Colour:
        return tuple(self.random.uniform(low, high, 3))

    def brush(self, box: tuple[float, float, float, float], label: int) -> Callable[..., None]:
        """Paints shapes, given in fractions of `box`, as one thing that stands on its bottom."""
        left, top, width, height = box
        distance = float(self.distance(top + height))

        def paint(
            colour: Colour, x1: float, y1: float, x2: float, y2: float, oval: bool = False
        ) -> None:
            a = round(left + x1 * width), round(top + y1 * height)
            b = round(left + x2 * width), round(top + y2 * height)
            for canvas, value in ((self.pixels, colour), (self.ids, label), (self.depth, distance)):
                if oval:
                    centre, axes = np.add(a, b) // 2, np.subtract(b, a) // 2
                    cv2.ellipse(canvas, centre.tolist(), axes.tolist(), 0, 0, 360, value, -1)
                else:
                    cv2.rectangle(canvas, a, b, value, -1)

        return paint


def _vehicle(scene: Scene, paint: Callable[..., None], roof: float, windows: int) -> None:
    body, glass = scene.colour(), scene.colour(25, 70)
    paint(body, roof, 0, 1 - roof, 0.5)
    paint(body, 0, 0.4, 1, 0.85)
    pane = (1 - 2 * roof) / max(windows, 1)
    for index in range(windows):
        paint(glass, roof + pane * (index + 0.15), 0.1, roof + pane * (index + 0.85), 0.38)
    for x in (0.1, 0.7):
        paint((15, 15, 15), x, 0.7, x + 0.2, 1, oval=True)


def _truck(scene: Scene, paint: Callable[..., None]) -> None:
    _vehicle(scene, paint, 0.1, 0)
    paint(scene.colour(), 0, 0, 0.7, 0.72)
    paint(scene.colour(25, 70), 0.75, 0.15, 0.9, 0.4)


def _person(scene: Scene, paint: Callable[..., None]) -> None:
    legs = scene.colour(10, 110)
    paint(legs, 0.15, 0.55, 0.42, 1)
    paint(legs, 0.58, 0.55, 0.85, 1)
    paint(scene.colour(), 0, 0.2, 1, 0.58)
    paint(
        tuple(np.array([130, 165, 215]) * scene.random.uniform(0.5, 1.1)),
        0.22,
        0,
        0.78,
        0.22,
        oval=True,
    )


# label id -> width and height in metres, and how it is drawn
_THINGS: dict[int, tuple[float, float, Callable[..., None]]] = {
    24: (0.8, 2.0, _person),
    26: (2.8, 1.5, lambda scene, paint: _vehicle(scene, paint, 0.2, 2)),
    27: (3.2, 2.4, _truck),
    28: (4.2, 2.2, lambda scene, paint: _vehicle(scene, paint, 0, 5)),
}


def draw_street(random: np.random.Generator) -> Scene:
    """Buildings and a road, with nothing on it."""
    scene = Scene(random)
    for left in range(-20, WIDTH, 45):
        height = random.uniform(25, 70)
        paint = scene.brush(
            (left, _HORIZON + 4 - height, random.uniform(30, 50), height), _BUILDING
        )
        paint(scene.colour(90, 170), 0, 0, 1, 1)
        for x, y in random.uniform(0.1, 0.7, (4, 2)):
            paint(scene.colour(40, 90), x, y, x + 0.15, y + 0.12)
    for x, y in random.uniform((0, _HORIZON + 15), (WIDTH, HEIGHT), (6, 2)):
        scene.brush((x, y, (y - _HORIZON) / 3, 1), _ROAD)(scene.colour(190, 230), 0, 0, 1, 1)
    return scene


def add_objects(scene: Scene, only: int | None = None) -> Scene:
    """Draw three to seven objects and trees into `scene`; `only` gives them all one label id."""
    random = scene.random
    count = random.integers(3, 8)
    lanes = random.permutation(8)[:count] + random.uniform(0.3, 0.7, count)
    for number, (bottom, lane) in enumerate(zip(np.sort(random.uniform(98, 165, count)), lanes)):
        label = only or int(
            random.choice([*_THINGS, _VEGETATION], p=[0.25, 0.27, 0.18, 0.18, 0.12])
        )
        metres = _THINGS.get(label, (1.5, 2.6))
        width, height = (
            side * (bottom - _HORIZON) / 3.6 * random.uniform(0.9, 1.1) + 6 for side in metres[:2]
        )
        box = (lane * WIDTH / 8 - width / 2, bottom - height, width, height)
        if label in _THINGS:
            _THINGS[label][2](scene, scene.brush(box, label * 1000 + number))
        else:
            paint = scene.brush(box, label)
            paint((30, 60, 90), 0.4, 0.5, 0.6, 1)
            paint((40, random.uniform(90, 170), 50), 0, 0, 1, 0.65, oval=True)
    return scene


def photograph(pixels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """8-bit pixels, with a camera's blur and noise."""
    grain = 3 * random.standard_normal(pixels.shape, np.float32)
    return (cv2.GaussianBlur(pixels, (3, 3), 0.6) + grain).clip(0, 255).astype(np.uint8)


def write_cityscapes(root: Path, split: str, count: int, seed: int = 0, fog: float = 0.02) -> None:
    """Write `count` frames under `root`: clear, foggy at the level `fog`, and their labels."""
    for index in range(count):
        random = np.random.default_rng((seed, index, *split.encode()))
        scene = add_objects(draw_street(random))
        clear = np.exp(-fog * random.uniform(1.3, 1.7) * scene.depth)[..., None].astype(np.float32)
        foggy = scene.pixels * clear + float(random.uniform(185, 225)) * (1 - clear)
        pictures = {
            ("leftImg8bit", "leftImg8bit"): photograph(scene.pixels, random),
            ("leftImg8bit_foggy", f"leftImg8bit_foggy_beta_{fog}"): photograph(foggy, random),
            ("gtFine", "gtFine_instanceIds"): scene.ids,
            ("gtFine", "gtFine_labelIds"): np.where(
                scene.ids < 1000, scene.ids, scene.ids // 1000
            ).astype(np.uint8),
        }
        for (folder, ending), picture in pictures.items():
            path = (
                root / folder / split / "generated" / f"generated_{index:06d}_000019_{ending}.png"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(cv2.imencode(".png", picture)[1].tobytes())
