"""`sfod check`: is the environment sound, and does a data set read as its owner expects?"""

import platform
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import nms

from sfod.data.catalog import open_dataset
from sfod.data.dataset import OBJECT, Frame
from sfod.data.images import UnreadableImage, read_image
from sfod.data.readers.folders import ImageFolder
from sfod.errors import SfodError, some
from sfod.evaluation import Detections
from sfod.progress import console, track
from sfod.report.drawing import draw_boxes
from sfod.report.results import show

_DRAWN = 6


def check(dataset: str | None, output: str | None) -> None:
    """Print the environment, then read every image and label of `dataset` and draw a few."""
    packages = ("sfod", "detectron2", "torch", "torchvision", "numpy")
    console.print(
        ", ".join([f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)])
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5)
    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    console.print(f"Compiled operators work on {hardware}.")
    if dataset is None:
        return

    opened = open_dataset(dataset)
    bare = type(opened) is ImageFolder
    frames = [Frame(name) for name in opened.files()] if bare else opened.frames()
    empty = "no labels" if bare else f"{sum(not len(f.names) for f in frames)} without objects"
    console.print(f"\n{dataset}: read as {type(opened).__name__}, {len(frames)} images, {empty}.")
    counts = Counter((name, kind == OBJECT) for f in frames for name, kind in zip(f.names, f.kinds))
    names = sorted({name for name, _ in counts})
    if names:
        rows = [[name, str(counts[name, True]), str(counts[name, False])] for name in names]
        show("Boxes", [["class", "objects", "ignored"], *rows])
    with ThreadPoolExecutor() as pool:
        problems = list(
            filter(None, track(pool.map(_problem, frames), "Reading images", len(frames)))
        )

    unreadable = {name for name, _, fatal in problems if fatal}
    drawable = [frame for frame in frames if len(frame.names) and frame.file_name not in unreadable]
    folder = Path(output or "output/check")
    for frame in drawable[:: max(len(drawable) // _DRAWN, 1)][:_DRAWN]:
        labels = np.array([names.index(name) for name in frame.names])
        truth = Detections(frame.boxes, np.ones(len(labels)), labels)
        folder.mkdir(parents=True, exist_ok=True)
        picture = draw_boxes(read_image(frame.file_name), truth, names)
        picture.save(folder / f"{Path(frame.file_name).name}.boxes.jpg")
    if drawable:
        console.print(f"\nSome frames with their boxes: {folder}")
    if problems:
        listed = some((f"\n  {text}" for _, text, _ in problems), 20).replace(", \n", "\n")
        raise SfodError(f"{len(problems)} image(s) have problems:{listed}")
    console.print("No problems found.")


def _problem(frame: Frame) -> tuple[str, str, bool] | None:
    """The frame's file, what is wrong with it, and whether that keeps it from being read."""
    try:
        height, width = read_image(frame.file_name).shape[1:]
    except UnreadableImage as error:
        return frame.file_name, str(error), True
    size = np.array([width, height])
    sides = frame.boxes[:, 2:].clip(0, size) - frame.boxes[:, :2].clip(0, size)
    if count := int((sides <= 0).any(axis=1).sum()):
        text = f"{frame.file_name} has {count} box(es) without area inside its {width}×{height}."
        return frame.file_name, text, False
    return None
