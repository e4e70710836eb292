"""What the commands share."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from sfod.api.model_option import find_model
from sfod.checkpoint.class_names import class_names
from sfod.checkpoint.weights import Weights, inherit_pixel_range, read_weights, weights_in_memory
from sfod.config import adaptation_config
from sfod.config.merge import convert
from sfod.data.classes import Labels
from sfod.data.images import pixel_range_of
from sfod.engine import runtime
from sfod.errors import SfodError
from sfod.methods.domains import open_labels
from sfod.report.results import read_results

type Pathlike = str | Path
type Paths = Pathlike | Sequence[Pathlike]
type Config = Pathlike | CfgNode
type Model = Pathlike | nn.Module | Mapping[str, Any] | None  # None: the config's MODEL.WEIGHTS
type Overrides = Sequence[Any] | dict[str, Any]


def as_list(paths: Paths | None) -> list[str] | None:
    """One or several names or paths, as a list."""
    if not paths:
        return None
    return [str(paths)] if isinstance(paths, str | Path) else list(dict.fromkeys(map(str, paths)))


def pairs(overrides: Overrides, classes: Sequence[str] | None = None, **keys: Any) -> list[Any]:
    """`KEY VALUE` pairs: those of `keys` that are not None (`A__B` for A.B), then `overrides`.

    An override may add data sets to those of `keys`, but may not otherwise contradict them.
    """
    named = {key.replace("__", "."): value for key, value in keys.items()}
    named["SFOD.CLASSES"] = classes
    first = [x for key, value in named.items() if value is not None for x in (key, value)]
    rest = list(chain(*overrides.items())) if isinstance(overrides, dict) else list(overrides)
    first, rest = ([str(x) if isinstance(x, Path) else x for x in part] for part in (first, rest))
    for key, value in zip(first[::2], first[1::2]):
        for other in (other for name, other in zip(rest[::2], rest[1::2]) if name == key):
            other = convert(other, value, key)
            extends = key in ("SFOD.TARGET", "DATASETS.TEST") and set(value) <= set(map(str, other))
            if other != value and not extends:
                raise SfodError(f"{key} is given twice: as {value} by an option, and as {other}.")
    return [*first, *rest]


def require_options(**options: Any) -> None:
    """Refuse a call that leaves out one of these options."""
    if missing := [name for name, value in options.items() if value in ("", (), None)]:
        raise SfodError(f"This needs `{missing[0]}`.")


def open_model(
    config_file: Config | None,
    method: str,
    overrides: Sequence[Any],
    given: Model = None,
    name: Pathlike | None = None,
    for_display: bool = False,
) -> tuple[CfgNode, Weights, list[str]]:
    """A user's own model: its config under `method`, its weights, and its class names if known.

    Args:
        given: its weights.
        name: the `--model` option, in place of `config_file`.
    """
    weights = None
    if isinstance(given, nn.Module | Mapping):
        weights = weights_in_memory(given)
    elif given is not None:
        weights = read_weights(str(given))
    config, origin = find_model(config_file, name, weights, overrides)
    overrides = pairs(overrides, MODEL__WEIGHTS=weights.origin if weights else origin or None)
    cfg, trained_on = adaptation_config(config, method, overrides, for_display)
    runtime.start(cfg)
    weights = weights or read_weights(cfg.MODEL.WEIGHTS)
    inherit_pixel_range(cfg, weights)
    required = bool(cfg.DATASETS.TEST or cfg.SFOD.LABELLED_TARGET)
    return cfg, weights, class_names(cfg, weights, trained_on, required)


def open_tests(cfg: CfgNode, classes: Sequence[str]) -> dict[str, Labels]:
    """`DATASETS.TEST`, checked before any slow work, as is the file that its scores will join."""
    read_results(Path(cfg.OUTPUT_DIR))
    tests = {name: open_labels(cfg, name, classes) for name in cfg.DATASETS.TEST}
    for labels in tests.values() if cfg.SFOD.PIXEL_RANGE else ():
        pixel_range_of([frame.file_name for frame in labels.frames], cfg.SFOD.PIXEL_RANGE)
    return tests
