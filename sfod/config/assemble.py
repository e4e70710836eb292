"""A finished config from a file, a recipe and command-line overrides."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from sfod.config.defaults import add_sfod_config
from sfod.config.files import Layer, read_layers, read_recipe, recipe_names
from sfod.config.merge import lookup, merge, parse_pairs
from sfod.config.rescale import rescale
from sfod.errors import SfodError, nearest
from sfod.registry import ADAPTERS, METHODS, enabled

logger = logging.getLogger(__name__)


def training_config(path: str | Path, overrides: Sequence[Any] = ()) -> CfgNode:
    """A whole experiment: the recipe that the file names, then the file, then the overrides."""
    return _assemble([], read_layers(Path(path)), parse_pairs(overrides))


def adaptation_config(
    path: str | Path, method: str, overrides: Sequence[Any] = ()
) -> tuple[CfgNode, list[str]]:
    """The model and input of a user's own config, then the recipe `method`, then the overrides.

    The file's solver and data belong to the source run and are left out. The names of its
    training sets are returned beside the config, for the class names that they may give.
    """
    kept = ("MODEL", "INPUT", "TEST.DETECTIONS_PER_IMAGE")
    own = ("DETECTOR", "CLASSES", "CLASS_MAP", "IMPORTS", "BACKBONES", "DATASETS", "CLASSIFIER")
    layers = read_layers(Path(path))
    source = _defaults()
    for layer in layers:
        if (names := lookup(layer, "DATASETS.TRAIN")) is not None:
            merge(source, {"DATASETS": {"TRAIN": names}})
    model = [
        parse_pairs([key, value])[0]
        for layer in layers
        for key in (*kept, *(f"SFOD.{name}" for name in own))
        if (value := lookup(layer, key)) is not None
    ]
    # The file's device is where the source was trained.
    model.append({"MODEL": {"DEVICE": _default_device()}})
    cfg = _assemble(model, [], parse_pairs(["SFOD.RECIPE", method, *overrides]))
    return cfg, list(source.DATASETS.TRAIN)


def recipe_component(cfg: CfgNode, recipe: str, slot: str) -> CfgNode:
    """`SFOD.<slot>` with a shipped recipe beneath, for a config that detectron2's loader read."""
    merged = _defaults()
    if recipe in recipe_names():
        for layer in read_recipe(recipe, _task(cfg)):
            merge(merged, layer)
    merge(merged, {"SFOD": {slot: cfg.SFOD[slot]}})
    return merged.SFOD[slot]


def _task(cfg: CfgNode) -> str:
    adapter: Any = ADAPTERS[cfg.SFOD.DETECTOR]
    return adapter.task


def _default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _defaults() -> CfgNode:
    cfg = get_cfg()
    add_sfod_config(cfg)
    cfg.MODEL.DEVICE = _default_device()
    cfg.SEED = 0
    return cfg


def _assemble(model: list[Layer], files: list[Layer], overrides: list[Layer]) -> CfgNode:
    def lay(layers: list[Layer]) -> CfgNode:
        cfg = _defaults()
        for index, layer in enumerate([*model, *layers]):
            merge(cfg, layer, strict=index >= len(model))
            if lookup(layer, "MODEL.META_ARCHITECTURE") in ADAPTERS:
                cfg.SFOD.DETECTOR = cfg.MODEL.META_ARCHITECTURE
        return cfg

    for name in lay([*files, *overrides]).SFOD.IMPORTS:
        _import(name)
    # The recipe goes underneath, but which one, and for which task, is said on top.
    draft = lay([*files, *overrides])
    name, task = draft.SFOD.RECIPE, _task(draft)
    if name in METHODS and name not in recipe_names():
        recipe = [*read_recipe("default", task), {"SFOD": {"METHOD": {name: {}}}}]
    else:
        recipe = read_recipe(name, task)
    layers = [*recipe, *files, *overrides]
    cfg = lay(layers)
    _check_architectures([*model, *layers])
    for name in cfg.SFOD.IMPORTS:
        _import(name)
    _check_ranges(cfg)
    rescale(cfg, [*([layer] for layer in [*recipe, *files]), overrides])
    learns = cfg.DATASETS.TRAIN or enabled(cfg.SFOD.LOSSES) or enabled(cfg.SFOD.LAYERS)
    if cfg.SFOD.NORM.BLEND > 0 and not learns:
        cfg.SOLVER.MAX_ITER = 0  # the statistics step is the whole method
    cfg.SFOD.CLASSES = [str(name) for name in cfg.SFOD.CLASSES]
    return cfg


def _check_architectures(layers: list[Layer]) -> None:
    """Each must be one of sfod's own, which have a default recipe, or have an adapter."""
    own = [name for name, built in META_ARCH_REGISTRY if hasattr(built, "default_recipe")]
    for layer in layers:
        name = lookup(layer, "MODEL.META_ARCHITECTURE")
        if name is not None and name not in (*own, *ADAPTERS):
            raise SfodError(
                f"sfod has no adapter for the META_ARCHITECTURE '{name}'. "
                f"{nearest(name, [*ADAPTERS, *own])}"
            )


def _import(name: str) -> None:
    """Import a module, or a .py file, once."""
    path = Path(name).resolve()
    module = f"sfod_import:{path}".replace(".", "_") if name.endswith(".py") else name
    if module in sys.modules:
        return
    logger.warning("Importing %s, as SFOD.IMPORTS asks.", name)
    spec = importlib.util.spec_from_file_location(module, path) if path.is_file() else None
    if spec and spec.loader:
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    elif name.endswith(".py"):
        raise SfodError(f"SFOD.IMPORTS names {name}, but there is no file at {path}.")
    else:
        if "" not in sys.path:
            sys.path.append("")  # the working directory, which a console script leaves out
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise SfodError(f"SFOD.IMPORTS names {name}, which fails: {error}.") from error


_RANGES = {
    "SOLVER.IMS_PER_BATCH": (1, None),
    "SOLVER.MAX_ITER": (0, None),
    "SOLVER.BASE_LR": (0, None),
    "SOLVER.CHECKPOINT_PERIOD": (1, None),
    "SFOD.EMA": (0, 1),
    "SFOD.EMA_PERIOD": (1, None),
    "SFOD.NORM.BLEND": (0, 1),
    "SFOD.SURVEY_IMAGES": (1, None),
    "SFOD.ACCUMULATE": (1, None),
    "SFOD.COMMITTEE_SIZE": (1, None),
    "SFOD.ROIS": (0, None),
    "SFOD.KEEP_PERIOD": (0, None),
    "SFOD.ONLINE_STEPS": (0, None),
}
_CHOICES = {
    "SFOD.SCOPE": ("all", "backbone", "norm", "none"),
    "SFOD.DATA": ("", "source", "both"),
    "SFOD.OPTIMIZER": ("sgd", "adamw"),
    "SFOD.PRECISION": ("auto", "float32", "bfloat16"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
}


def _check_ranges(cfg: CfgNode) -> None:
    for key, (low, high) in _RANGES.items():
        value = lookup(cfg, key)
        if not (value >= low and (high is None or value <= high)):
            allowed = f"at least {low}" if high is None else f"between {low} and {high}"
            raise SfodError(f"{key} must be {allowed}, not {value}.")
    for key, choices in _CHOICES.items():
        if lookup(cfg, key) not in choices:
            allowed = " or ".join(choice or "empty" for choice in choices)
            raise SfodError(f"{key} must be {allowed}, not '{lookup(cfg, key)}'.")
