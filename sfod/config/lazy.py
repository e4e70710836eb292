"""detectron2's LazyConfigs. A .py file is code; a YAML dump may only name a model's parts."""

import re
from collections.abc import Mapping
from functools import partial, reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from detectron2.config import LazyConfig
from detectron2.utils.registry import locate
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sfod.config.yaml_files import PlainLoader, parse_yaml
from sfod.errors import SfodError

_PACKAGES = re.compile(r"(detectron2\.(modeling|layers)|torch\.nn|timm\.(models|layers))\.")
_BUILDERS = ("ResNet.make_default_stages", "ResNet.make_stage")  # the functions among the parts


class _DumpLoader(PlainLoader):
    """Reads the Python tags in a dump as plain mappings, which `_resolve` then checks."""


def _name(loader: _DumpLoader, name: str, node: Any) -> dict[str, Any]:
    return {"_name_": name}


def _object(loader: _DumpLoader, name: str, node: Any) -> dict[str, Any]:
    if isinstance(node, yaml.SequenceNode):
        return {"_call_": name, "args": loader.construct_sequence(node, deep=True), "kwargs": {}}
    fields = loader.construct_mapping(node, deep=True)
    if name == "functools.partial":
        function, args, kwargs, _ = fields["state"]
        return {"_call_": name, "args": [function, *args], "kwargs": kwargs}
    if "args" in fields:
        return {"_call_": name, "args": fields["args"], "kwargs": {}}
    return {"_call_": name, "args": [], "kwargs": fields}


_DumpLoader.add_multi_constructor("tag:yaml.org,2002:python/name:", _name)
for _tag in ("object", "object/new", "object/apply"):
    _DumpLoader.add_multi_constructor(f"tag:yaml.org,2002:python/{_tag}:", _object)


def _part(name: str, imports: Mapping[str, ModuleType]) -> Any:
    """What a dotted name stands for, if a dump may name it."""
    for prefix, module in imports.items():
        if name.startswith(f"{prefix}."):
            found = reduce(getattr, name.removeprefix(f"{prefix}.").split("."), module)
            if getattr(found, "__module__", "").startswith(module.__name__):
                return found
    if _PACKAGES.match(name):
        found = locate(name)
        is_part = isinstance(found, type) or getattr(found, "__qualname__", "") in _BUILDERS
        if is_part and _PACKAGES.match(f"{found.__module__}."):
            return found
    raise SfodError(
        f"The config names {name}, which is no model class of detectron2, torch.nn or timm. If it "
        f"is your own, name its module in SFOD.IMPORTS; or give the .py config."
    )


def _resolve(node: Any, imports: Mapping[str, ModuleType]) -> Any:
    """A part of a dump, with the classes in place of their names."""
    if isinstance(node, list):
        return [_resolve(item, imports) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _resolve(value, imports) for key, value in node.items()}
    if "_name_" in node:
        return _part(node["_name_"], imports)
    if "_call_" in node:
        build = partial if node["_call_"] == "functools.partial" else _part(node["_call_"], imports)
        return build(*node["args"], **node["kwargs"])
    if isinstance(node.get("_target_"), str):
        node["_target_"] = _part(node["_target_"], imports)
    elif isinstance(node.get("_target_"), dict | list):
        raise SfodError("A _target_ in a YAML config must be the name of a class.")
    return node


def read_lazy_config(path: Path, imports: Mapping[str, ModuleType]) -> tuple[Any, Any]:
    """A LazyConfig's `model`, ready for detectron2's `instantiate`, and the whole of it.

    Args:
        imports: the modules of `SFOD.IMPORTS`, by the names that a dump would give them.
    """
    if not path.is_file():
        raise SfodError(f"No config file at {path.absolute()}.")
    if path.suffix == ".py":
        try:
            whole = LazyConfig.load(str(path))
        except Exception as error:  # the user's code can raise anything
            raise SfodError(f"{path} fails: {type(error).__name__}: {error}") from error
    else:
        whole = OmegaConf.create(parse_yaml(path.read_bytes(), path, _DumpLoader))
    if "model" not in whole:
        raise SfodError(f"{path} is a LazyConfig without a `model`.")
    if path.suffix == ".py":
        return whole.model, whole
    try:
        return _resolve(OmegaConf.to_container(whole.model, resolve=True), imports), whole
    except (OmegaConfBaseException, ImportError, AttributeError, TypeError) as error:
        raise SfodError(f"Cannot read the model in {path}: {error}") from error
