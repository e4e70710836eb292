"""`sfod check`: does adaptation run here, and does a data set read as its owner expects?"""

import platform
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode

from sfod.api.inputs import pairs
from sfod.config import data_config
from sfod.data.catalog import open_dataset
from sfod.data.classes import Labels, own_classes
from sfod.data.dataset import OBJECT, Dataset, Frame
from sfod.data.images import UnreadableImage, pixel_range_of, read_image, read_values
from sfod.data.readers.folders import ImageFolder
from sfod.data.validation import box_defects, dataset_errors, disagreement, repeated_images
from sfod.demo.trial_step import take_trial_step
from sfod.engine import runtime
from sfod.engine.output_folder import reporting
from sfod.errors import SfodError, some
from sfod.evaluation.detection import MAX_DETECTIONS, Detections
from sfod.modeling.fast.precision import precision
from sfod.progress import console, show, track
from sfod.report.drawing import draw_boxes

_DRAWN = 6


@reporting()
def check(
    dataset: Sequence[str] | None,
    output: str | None,
    classes: Sequence[str] | None,
    overrides: Sequence[str],
) -> None:
    """Take one adaptation step, then read every image and label of each data set and draw a few."""
    own_keys = ["MODEL.DEVICE", "SFOD.PRECISION", "SFOD.PIXEL_RANGE"]
    cfg = data_config(pairs(overrides, classes), own_keys)
    packages = ("sfod", "detectron2", "torch", "torchvision", "numpy")
    console.print(
        ", ".join([f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)])
    )
    runtime.start(cfg)
    take_trial_step(cfg.MODEL.DEVICE, cfg.SFOD.PRECISION)
    hardware = f"{torch.get_num_threads()} CPU thread(s)"
    if cfg.MODEL.DEVICE.startswith("cuda"):
        hardware = torch.cuda.get_device_name() if torch.cuda.device_count() else cfg.MODEL.DEVICE
    console.print(f"An adaptation step works on {hardware}, in {precision(cfg)}.")

    folder = Path(output or "output/check")
    problems = [text for name in dataset or () for text in _check_dataset(cfg, name, folder)]
    if problems:
        listed = some((f"\n  {text}" for text in problems), 20).replace(", \n", "\n")
        raise SfodError(f"{len(problems)} problem(s):{listed}")
    if dataset:
        console.print("No problems found.")


def _check_dataset(cfg: CfgNode, name: str, folder: Path) -> list[str]:
    """Print a data set's counts, draw some of its frames, and return its problems."""
    dataset = open_dataset(name, arguments=cfg.SFOD.DATASETS)
    bare = type(dataset) is ImageFolder
    frames = [Frame(file) for file in dataset.files()] if bare else dataset.frames()
    empty = "no labels" if bare else f"{sum(not len(f.names) for f in frames)} without objects"
    console.print(f"\n{name}: read as {type(dataset).__name__}, {len(frames)} images, {empty}.")
    pixel_range = pixel_range_of([frame.file_name for frame in frames], cfg.SFOD.PIXEL_RANGE)
    if pixel_range:
        black, white = pixel_range
        console.print(f"In images of more than 8 bits, {black:g} is black and {white:g} is white.")
    counts = Counter((x, kind == OBJECT) for f in frames for x, kind in zip(f.names, f.kinds))
    names = sorted({x for x, _ in counts})
    if names:
        rows = [[x, str(counts[x, True]), str(counts[x, False])] for x in names]
        show("Boxes", [["class", "objects", "ignored"], *rows])
    with ThreadPoolExecutor() as pool:
        checked = pool.map(partial(_frame_problems, dataset), frames)
        by_frame = list(track(checked, "Reading images", len(frames)))

    drawable = [f for f, (readable, _) in zip(frames, by_frame) if readable and len(f.boxes)]
    for frame in drawable[:: max(len(drawable) // _DRAWN, 1)][:_DRAWN]:
        labels = np.array([names.index(x) for x in frame.names])
        truth = Detections(frame.boxes, np.ones(len(labels)), labels)
        folder.mkdir(parents=True, exist_ok=True)
        picture = draw_boxes(read_image(frame.file_name, pixel_range), truth, names)
        picture.save(folder / f"{Path(frame.file_name).name}.boxes.jpg")
    if drawable:
        console.print(f"\nSome frames with their boxes: {folder}")

    problems = [*dataset_errors(frames), *repeated_images(frames)]
    if not bare and dataset.task == "detection":
        try:
            classes = cfg.SFOD.CLASSES or own_classes(dataset)
            Labels(dataset, classes, cfg.SFOD.CLASS_MAP).require_objects()
        except SfodError as error:
            problems.append(str(error))
    return problems + [text for _, texts in by_frame for text in texts]


def _frame_problems(dataset: Dataset, frame: Frame) -> tuple[bool, list[str]]:
    """Whether a frame's image can be read, and what is wrong with the frame."""
    try:
        read_values(frame.file_name)
        problem = disagreement(dataset, frame)
    except UnreadableImage as error:
        return False, [str(error)]
    problems = [problem] if problem else list(box_defects(frame))
    objects = Counter(name for name, kind in zip(frame.names, frame.kinds) if kind == OBJECT)
    if max(objects.values(), default=0) > MAX_DETECTIONS:
        problems.append(
            f"{frame.file_name} has more objects of one class than the {MAX_DETECTIONS} "
            f"detections that AP counts."
        )
    return True, problems
