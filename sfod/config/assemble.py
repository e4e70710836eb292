"""A finished config from a file, a recipe and command-line overrides."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from sfod.config import checks
from sfod.config.defaults import add_sfod_config
from sfod.config.imports import import_modules
from sfod.config.merge import given_keys, lookup, merge, parse_pairs
from sfod.config.rescale import rescale
from sfod.config.yaml_files import (
    Settings,
    read_config,
    read_recipe,
    read_with_bases,
    recipe_files,
    recipe_names,
)
from sfod.errors import SfodError, nearest
from sfod.registry import ADAPTERS, METHODS, enabled

# What a user's own config says about the model. The rest of it belongs to the source run.
_MODEL_KEYS = (
    "MODEL",
    "INPUT",
    "TEST.DETECTIONS_PER_IMAGE",
    "SFOD.DETECTOR",
    "SFOD.MODEL",
    "SFOD.CLASSES",
    "SFOD.CLASS_MAP",
    "SFOD.IMPORTS",
    "SFOD.BACKBONES",
    "SFOD.DATASETS",
    "SFOD.CLASSIFIER",
    "SFOD.PIXEL_RANGE",
    "SFOD.OPERATING_THRESHOLD",
)


def training_config(
    path: str | Path | CfgNode,
    overrides: Sequence[Any] = (),
    trained: bool = False,
    defaults: Sequence[Any] = (),
) -> CfgNode:
    """A whole experiment: the recipe that the file names, then the file, then the overrides.

    Args:
        trained: whether it starts from a trained model, which some recipes treat more gently.
        defaults: `KEY VALUE` pairs that lie beneath all of those.
    """
    typed = parse_pairs(overrides)
    cfg = _assemble(parse_pairs(defaults), read_config(path), typed, trained)
    _refuse_code_from_files(cfg, path, typed)
    _keep_low_scores(cfg, typed, keep_lower=True)
    return cfg


def adaptation_config(
    path: str | Path | CfgNode | Settings,
    method: str,
    overrides: Sequence[Any] = (),
    for_display: bool = False,
) -> tuple[CfgNode, list[str]]:
    """The model and input of a user's own config, then the recipe `method`, then the overrides.

    The file's solver and data belong to the source run and are left out. The names of its
    training sets are returned beside the config, for the class names that they may give.

    Args:
        for_display: keep the file's score threshold, which otherwise must not hide any detection.
    """
    stack, source = read_config(path), _defaults()
    for settings in stack:
        checks.check_foreign_keys(settings, source, _MODEL_KEYS)
        if (names := lookup(settings, "DATASETS.TRAIN")) is not None:
            merge(source, {"DATASETS": {"TRAIN": names}})
    model = [
        parse_pairs([key, value])[0]
        for settings in stack
        for key in _MODEL_KEYS
        if (value := lookup(settings, key)) is not None
    ]
    # The file's device is where the source was trained.
    model.append({"MODEL": {"DEVICE": default_device()}})
    typed = parse_pairs(["SFOD.RECIPE", method, *overrides])
    cfg = _assemble(model, [], typed, trained=True)
    _refuse_code_from_files(cfg, path, typed)
    if "SFOD.OPERATING_THRESHOLD" not in given_keys([*stack, *typed]):
        raised = [
            x for key in checks.SCORE_THRESHOLDS if (x := lookup(cfg, key)) > checks.MIN_SCORE
        ]
        cfg.SFOD.OPERATING_THRESHOLD = max(raised, default=cfg.SFOD.OPERATING_THRESHOLD)
    if not for_display:
        _keep_low_scores(cfg, typed, keep_lower=False)
    return cfg, list(source.DATASETS.TRAIN)


def data_config(overrides: Sequence[Any], more: Sequence[str] = ()) -> CfgNode:
    """For a command without a model. It takes the keys on reading data, and those in `more`."""
    typed = parse_pairs(overrides)
    cfg = _assemble([], [], typed, trained=False)
    keys = ["SFOD.CLASSES", "SFOD.CLASS_MAP", "SFOD.DATASETS", "SFOD.IMPORTS", *more]
    checks.allow_only(typed, keys, "this command takes no model")
    return cfg


def _refuse_code_from_files(
    cfg: CfgNode, config: str | Path | CfgNode | Settings, overrides: list[Settings]
) -> None:
    """A .py file in `SFOD.MODEL` gets run. So only the caller may name one, and no YAML file."""
    callers = overrides if isinstance(config, str | Path) else [*read_config(config), *overrides]
    name = cfg.SFOD.MODEL
    if name.endswith(".py") and name not in (lookup(x, "SFOD.MODEL") for x in callers):
        raise SfodError(f"A YAML file would run the code in {name}. Give that as --config-file.")


def _keep_low_scores(cfg: CfgNode, overrides: list[Settings], keep_lower: bool) -> None:
    """Replace a file's score threshold, which is often set high for drawing, by the usual one."""
    for key in checks.SCORE_THRESHOLDS:
        value = lookup(cfg, key)
        if key not in given_keys(overrides):
            usual = min(value, checks.MIN_SCORE) if keep_lower else checks.MIN_SCORE
            merge(cfg, parse_pairs([key, usual])[0])
        elif value > checks.MIN_SCORE:
            raise SfodError(
                f"{key} {value} would cut detections that AP and pseudo-labels need. Above "
                f"{checks.MIN_SCORE}, it is for `sfod predict` only."
            )


def recipe_value(name: str, cfg: CfgNode, key: str) -> Any:
    """What a recipe sets `key` to for the model of `cfg`, if it does."""
    recipe = read_recipe(name, _adapter(cfg).task, has_features=_adapter(cfg).has_features)
    values = [lookup(settings, key) for settings in recipe]
    return next((value for value in reversed(values) if value is not None), None)


def shipped_value(cfg: CfgNode, key: str) -> Any:
    """What the shipped recipe that `cfg` runs or extends sets `key` to, if it does."""
    name = cfg.SFOD.RECIPE
    if name.endswith((".yaml", ".yml")):
        extended = (lookup(settings, "SFOD.RECIPE") for settings in read_with_bases(Path(name)))
        name = next(filter(None, extended), "")
    elif name and name not in recipe_names():  # a method class runs over the default recipe
        name = "default"
    return recipe_value(name, cfg, key)


def with_recipe(cfg: CfgNode) -> CfgNode:
    """A config from detectron2's own loader, with its recipe's `SFOD` keys filled in.

    That loader does not record which keys were given, so the recipe replaces those that have
    their default values. A config that holds its recipe's components already keeps all its values.
    """
    cfg = cfg.clone()
    cfg.defrost()
    import_modules(cfg.SFOD.IMPORTS)
    _keep_low_scores(cfg, overrides=[], keep_lower=True)
    merged = _defaults()
    changed = _changes(cfg.SFOD, merged.SFOD)
    for settings in _recipe(cfg, trained=False):
        merge(merged, {"SFOD": settings.get("SFOD", {})})
    slots = [key for key, value in merged.SFOD.items() if isinstance(value, CfgNode)]
    if not all(merged.SFOD[slot].keys() <= cfg.SFOD[slot].keys() for slot in slots):
        merge(merged, {"SFOD": changed})
        cfg.SFOD = merged.SFOD
    checks.check_values(cfg)
    return cfg


def _changes(node: CfgNode, defaults: CfgNode) -> Settings:
    return {
        key: _changes(value, defaults[key]) if isinstance(defaults.get(key), CfgNode) else value
        for key, value in node.items()
        if key not in defaults or value != defaults[key]
    }


def _recipe(cfg: CfgNode, trained: bool) -> list[Settings]:
    """The recipe that `cfg` names. If it names neither a recipe nor a loss, its meta-architecture's
    own gives the `SFOD` keys, but not the optimiser or the schedule."""
    name, adapter = cfg.SFOD.RECIPE, _adapter(cfg)
    read = partial(read_recipe, task=adapter.task, has_features=adapter.has_features)
    if name in METHODS and name not in recipe_names():
        return [*read("default"), {"SFOD": {"METHOD": {name: {}}}}]
    if name or cfg.SFOD.LOSSES:
        return read(name, trained=trained)
    architecture = dict(META_ARCH_REGISTRY).get(cfg.MODEL.META_ARCHITECTURE)
    recipe = read(getattr(architecture, "default_recipe", ""))
    own = [{"SFOD": settings.get("SFOD", {})} for settings in recipe]
    return [*own, {"SFOD": {"OPTIMIZER": "sgd"}}] if own else []


def _adapter(cfg: CfgNode) -> Any:
    return ADAPTERS[cfg.SFOD.DETECTOR]


def default_device() -> str:
    """CUDA if there is a GPU, else the CPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def _defaults() -> CfgNode:
    cfg = get_cfg()
    add_sfod_config(cfg)
    cfg.MODEL.DEVICE = default_device()
    cfg.SEED = 0
    return cfg


def _assemble(
    model: list[Settings], files: list[Settings], overrides: list[Settings], trained: bool
) -> CfgNode:
    def lay(stack: list[Settings]) -> CfgNode:
        cfg = _defaults()
        for index, settings in enumerate([*model, *stack]):
            merge(cfg, settings, strict=index >= len(model))
            if lookup(settings, "MODEL.META_ARCHITECTURE") in ADAPTERS:
                cfg.SFOD.DETECTOR = cfg.MODEL.META_ARCHITECTURE
        return cfg

    # The recipe goes underneath, but which one, and for which task, is said on top. The task may
    # be that of an adapter which the recipe itself imports.
    name = lay([*files, *overrides]).SFOD.RECIPE
    own_recipe = recipe_files(name) if name.endswith((".yaml", ".yml")) else []
    imports = [lookup(settings, "SFOD.IMPORTS") for settings in own_recipe]
    from_recipe = [{"SFOD": {"IMPORTS": names}} for names in imports if names]
    for stack in ([*files, *overrides], [*from_recipe, *files, *overrides]):
        import_modules(lay(stack).SFOD.IMPORTS)
    recipe = _recipe(lay([*files, *overrides]), trained)
    stack = [*recipe, *files, *overrides]
    cfg = lay(stack)
    _check_architecture([*model, *stack])
    import_modules(cfg.SFOD.IMPORTS)
    checks.check_values(cfg)
    if cfg.SFOD.MODEL:
        checks.check_named_model(cfg, overrides)
        _train_at_test_size(cfg, given_keys([*model, *stack]))
    checks.check_supported(cfg, _defaults(), [*recipe, *files], overrides)
    rescale(cfg, [*([settings] for settings in [*recipe, *files]), overrides])
    learns = cfg.DATASETS.TRAIN or enabled(cfg.SFOD.LOSSES) or enabled(cfg.SFOD.LAYERS)
    if cfg.SFOD.NORM.BLEND > 0 and not learns:
        cfg.SOLVER.MAX_ITER = 0  # the statistics step is the whole method
    cfg.SFOD.CLASSES = [str(name) for name in cfg.SFOD.CLASSES]
    return cfg


def _train_at_test_size(cfg: CfgNode, given: Sequence[str]) -> None:
    """A model that `SFOD.MODEL` names brings no training sizes of its own."""
    if "INPUT.MIN_SIZE_TRAIN" not in given:
        cfg.INPUT.MIN_SIZE_TRAIN = (cfg.INPUT.MIN_SIZE_TEST,)
    if "INPUT.MAX_SIZE_TRAIN" not in given:
        cfg.INPUT.MAX_SIZE_TRAIN = cfg.INPUT.MAX_SIZE_TEST


def _check_architecture(stack: list[Settings]) -> None:
    """The last plain model that the `stack` of settings names must have an adapter. sfod's own
    meta-architectures, which have a default recipe, only wrap it."""
    own = [name for name, built in META_ARCH_REGISTRY if hasattr(built, "default_recipe")]
    named = [lookup(settings, "MODEL.META_ARCHITECTURE") for settings in stack]
    plain = [name for name in named if name is not None and name not in own]
    if plain and plain[-1] not in ADAPTERS:
        raise SfodError(
            f"sfod has no adapter for the META_ARCHITECTURE '{plain[-1]}'. "
            f"{nearest(plain[-1], [*ADAPTERS, *own])}"
        )
