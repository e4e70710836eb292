"""Opening a data set by name or path."""

import copy
import os
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from sfod.data.classes import Labels
from sfod.data.dataset import OBJECT, Dataset, DictDataset, download_advice, require
from sfod.data.footage import list_footage
from sfod.data.images import image_size, list_files
from sfod.data.readers.bdd import BDD100K, Scalabel
from sfod.data.readers.cityscapes import FOG_LEVELS, Cityscapes, CityscapesSegmentation
from sfod.data.readers.coco import Coco
from sfod.data.readers.folders import ClassFolders, ImageFolder, MaskFolders
from sfod.data.readers.kitti import Kitti
from sfod.data.readers.voc import Voc
from sfod.data.readers.yolo import Yolo, find_names
from sfod.errors import SfodError, nearest, some
from sfod.files import json_layout
from sfod.registry import DATASETS

_SHARE = re.compile(r"(.+)\[(?:(\d+)%)?:(?:(\d+)%)?]")


def data_root() -> Path:
    """Where the named data sets live."""
    return Path(os.environ.get("DETECTRON2_DATASETS") or "datasets").expanduser()


def open_dataset(
    name: str,
    task: str = "detection",
    arguments: Mapping[str, Any] | None = None,
    split: str = "val",
) -> Dataset:
    """A data set registered with sfod or detectron2, or at a path, perhaps under the data root.

    `NAME[:80%]` and `NAME[80%:]` are a fixed random share of it, and the rest.

    Args:
        arguments: data set name -> its arguments, as in `SFOD.DATASETS`.
        split: which part to read of a path that holds several, as data.yaml and BDD100K's root
            do: "train", "val", or "unlabelled" for the training images if there are any.
    """
    if share := _SHARE.fullmatch(name):
        whole = open_dataset(share[1], task, arguments, split)
        part: Any = copy.copy(whole)
        part.files = lambda: [file for file in whole.files() if _within(share, file)]
        part.frames = lambda: [f for f in whole.frames() if _within(share, f.file_name)]
        return part
    if name in DATASETS:
        made = DATASETS.build(name, (arguments or {}).get(name) or {})
        return made if isinstance(made, Dataset) else DictDataset(made)
    if name in DatasetCatalog:
        dicts = DatasetCatalog.get(name)
        return DictDataset(dicts, MetadataCatalog.get(name).get("thing_classes", ()))
    path = find_path(name)
    if task != "detection":
        return ClassFolders(path) if task == "classification" else MaskFolders(path)
    return _open_file(path, split) if path.is_file() else _open_folder(path, split)


def _within(share: re.Match[str], file: str) -> bool:
    place = zlib.crc32(os.fsencode("/".join(Path(file).parts[-2:]))) % 100
    return int(share[2] or 0) <= place < int(share[3] or 100)


def find_path(name: str) -> Path:
    """The file or folder `name`, from the working directory or else the data root."""
    places = dict.fromkeys(p.absolute() for p in (Path(name).expanduser(), data_root() / name))
    for path in places:
        if path.exists():
            return path
    advice = "" if os.sep in name else f"\nNo data set has that name. {nearest(name, DATASETS)}"
    raise SfodError(f"Cannot find '{name}'.\nLooked for: {' and '.join(map(str, places))}{advice}")


def target_files(name: str, arguments: Mapping[str, Any] | None = None) -> list[str]:
    """The images and videos of a data set, file or folder. No label of a folder is opened."""
    if share := _SHARE.fullmatch(name):
        files = [file for file in target_files(share[1], arguments) if _within(share, file)]
        if not files:
            raise SfodError(f"No image falls into {name}.")
        return files
    if name in DATASETS or name in DatasetCatalog:
        return open_dataset(name, arguments=arguments).files()
    path = find_path(name)
    if path.suffix.lower() in (".yaml", ".yml", ".txt", ".json") and path.is_file():
        return _open_file(path, "unlabelled").files()
    return [str(file) for file in list_footage(path / "images" if _has_masks(path) else path)]


def _has_masks(path: Path) -> bool:
    return (path / "images").is_dir() and (path / "masks").is_dir()


def _open_file(path: Path, split: str) -> Dataset:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return Yolo(path, split)
    if suffix == ".txt" and (path.parent.name == "Main" or path.parent.parent.name == "ImageSets"):
        return Voc(path.parents[2], path)
    if suffix != ".json":
        return ImageFolder(path)
    if json_layout(path, ("frames", "images", "annotations")) not in ("list", "frames"):
        return Coco(path)
    places = [base / "images" / "100k" / path.stem.split("_")[-1] for base in path.parents[:3]]
    return Scalabel(path, next(filter(Path.is_dir, [*places, path.parent / "images"]), path.parent))


def _open_folder(path: Path, split: str) -> Dataset:
    if parts := [name for name in ("val", "train") if (path / "images" / "100k" / name).is_dir()]:
        return BDD100K(path, parts[0] if split == "val" else "train")
    if path.parent.name == "100k" and len(path.parents) > 2:
        return BDD100K(path.parents[2], path.name)
    if (path / "gtFine").is_dir():
        raise SfodError(
            f"{path} is Cityscapes, which is opened by a name that states the split and fog, such "
            f"as cityscapes_val or foggy_cityscapes_0.02_val. Set DETECTRON2_DATASETS={path.parent}"
        )
    for folder in (path, path / "training"):
        if (folder / "label_2").is_dir():
            return Kitti(folder)
    if path.name in ("image_2", "label_2"):
        return Kitti(path.parent)
    if list_files(path, [".xml"]):
        return Voc(path)
    if find_names(path):
        return Yolo(path, split)
    files = [f for f in list_files(path, [".json"]) if f.parent in (path, path / "annotations")]
    if len(files) > 1:
        raise SfodError(f"{path} holds several JSON files. Name one: {some(files)}.")
    return _open_file(files[0], split) if files else ImageFolder(path)


def detectron2_dicts(name: str) -> list[dict[str, Any]]:
    """A named data set as detectron2's dataset dicts, in its own classes."""
    dataset = open_dataset(name)
    labels = Labels(dataset, MetadataCatalog.get(name).thing_classes)
    dicts = []
    for frame in labels.frames:
        height, width = image_size(frame.file_name)
        annotations = [
            {
                "bbox": box,
                "bbox_mode": BoxMode.XYXY_ABS,
                "category_id": c,
                "iscrowd": int(k != OBJECT),
            }
            for box, c, k in zip(*(part.tolist() for part in labels.boxes(frame)))
            if c >= 0
        ]
        record = {"file_name": frame.file_name, "image_id": Path(frame.file_name).stem}
        dicts.append(record | {"height": height, "width": width, "annotations": annotations})
    return dicts


class Sim10k(Voc):
    """Sim10k, whose protocol uses its cars alone."""

    classes = ("car",)
    optional = ("motorbike", "person")

    def __init__(self, root: Path) -> None:
        super().__init__(require(root, "Sim10k", download_advice("its images and annotations")))


def _register(name: str, reader: type[Dataset], folder: str, *arguments: str | None) -> None:
    @DATASETS.register(name)
    def build(root: str | None = None) -> Dataset:
        return reader(Path(root) if root else data_root() / folder, *arguments)  # type: ignore[call-arg]

    if name in DatasetCatalog:
        return
    if reader.task == "detection":
        DatasetCatalog.register(name, partial(detectron2_dicts, name))
    key = "thing_classes" if reader.task == "detection" else "stuff_classes"
    MetadataCatalog.get(name).set(**{key: list(reader.classes)})


def _register_public() -> None:
    for split in ("train", "val"):
        for fog in (None, *FOG_LEVELS, "all"):
            name = f"foggy_cityscapes_{fog}" if fog else "cityscapes"
            _register(f"{name}_{split}", Cityscapes, "cityscapes", split, fog)
            _register(f"{name}_sem_seg_{split}", CityscapesSegmentation, "cityscapes", split, fog)
        _register(f"bdd100k_{split}", BDD100K, "bdd100k", split)
        for time, value in {
            "daytime": "daytime",
            "night": "night",
            "dawn_dusk": "dawn/dusk",
        }.items():
            _register(f"bdd100k_{time}_{split}", BDD100K, "bdd100k", split, value)
    _register("kitti_train", Kitti, "kitti/training")
    _register("sim10k_train", Sim10k, "sim10k")
    DATASETS.register("coco_json")(Coco)


_register_public()
