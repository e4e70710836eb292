"""detectron2's models from a LazyConfig. They take the adapter of their class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, instantiate
from omegaconf import OmegaConf

from sfod.config.imports import import_modules
from sfod.config.lazy import read_lazy_config
from sfod.config.yaml_files import Settings
from sfod.errors import SfodError


def _instantiate(path: Path, imports: Sequence[str]) -> tuple[Any, Any]:
    """The model with fresh weights, and the whole config."""
    model, whole = read_lazy_config(path, import_modules(imports))
    try:
        return instantiate(model), whole
    except (TypeError, KeyError, ValueError, AssertionError, ImportError) as error:
        raise SfodError(f"detectron2 cannot build the model in {path}: {error}") from error


def _predictors(model: Any) -> list[Any]:
    """The modules that turn a detector's scores into its detections."""
    return [module for module in model.modules() if hasattr(module, "test_score_thresh")]


def _count_attribute(predictor: Any) -> str:
    in_rcnn = hasattr(predictor, "test_topk_per_image")
    return "test_topk_per_image" if in_rcnn else "max_detections_per_image"


def _head_key(architecture: str) -> str:
    return "RETINANET" if architecture == "RetinaNet" else "ROI_HEADS"


def describe(path: Path, imports: Sequence[str]) -> Settings:
    """What a config must say of the model, its input and the names of its training sets."""
    model, whole = _instantiate(path, imports)
    architecture = type(model).__name__
    if not _predictors(model):
        raise SfodError(f"The model in {path} is a {architecture}, which is no detector.")
    predictor = _predictors(model)[-1]

    def given(key: str) -> Any:
        return OmegaConf.select(whole, f"dataloader.{key}", throw_on_resolution_failure=False)

    channels = given("test.mapper.image_format") or getattr(model, "input_format", None)
    test_input = {"FORMAT": channels or "BGR"}
    for step in given("test.mapper.augmentations") or ():
        if "short_edge_length" not in step:
            raise SfodError(f"{path} has a test augmentation other than ResizeShortestEdge.")
        short = step.short_edge_length
        test_input["MIN_SIZE_TEST"] = short if isinstance(short, int) else max(short)
        test_input["MAX_SIZE_TEST"] = step.get("max_size", 100_000)
    names = given("train.dataset.names") or []
    return {
        "MODEL": {
            "META_ARCHITECTURE": architecture,
            "PIXEL_MEAN": model.pixel_mean.flatten().tolist(),
            "PIXEL_STD": model.pixel_std.flatten().tolist(),
            _head_key(architecture): {
                "NUM_CLASSES": predictor.num_classes,
                "SCORE_THRESH_TEST": predictor.test_score_thresh,
            },
        },
        "INPUT": test_input,
        "TEST": {"DETECTIONS_PER_IMAGE": getattr(predictor, _count_attribute(predictor))},
        "DATASETS": {"TRAIN": [names] if isinstance(names, str) else list(names)},
    }


def build(cfg: CfgNode) -> Any:
    """The model of the LazyConfig `SFOD.MODEL`, which keeps the detections that `cfg` asks for."""
    model, _ = _instantiate(Path(cfg.SFOD.MODEL), cfg.SFOD.IMPORTS)
    for predictor in _predictors(model):
        predictor.test_score_thresh = cfg.MODEL[_head_key(cfg.SFOD.DETECTOR)].SCORE_THRESH_TEST
        setattr(predictor, _count_attribute(predictor), cfg.TEST.DETECTIONS_PER_IMAGE)
    return model
