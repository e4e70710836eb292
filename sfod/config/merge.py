"""Laying files and command-line pairs over a config, with errors that name the key."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from sfod.config.yaml_files import Settings, parse_yaml
from sfod.errors import SfodError, nearest

# Naming a component in one of these replaces the one that was there.
_SINGLE = ("SFOD.LABELER", "SFOD.METHOD", "SFOD.IMAGE_DISCRIMINATOR", "SFOD.INSTANCE_DISCRIMINATOR")


def given_keys(stack: Sequence[Settings]) -> list[str]:
    """The dotted keys in a `stack` of settings, also those in a value like "{ENABLED: true}"."""

    def decoded(value: Any) -> Any:
        inner = _decode(value) if isinstance(value, str) and value.startswith("{") else value
        return {k: decoded(v) for k, v in inner.items()} if isinstance(inner, dict) else inner

    return list(dict.fromkeys(key for settings in stack for key in flatten(decoded(settings))))


def parse_pairs(pairs: Sequence[Any]) -> list[Settings]:
    """`KEY VALUE ...` as one nested mapping for each pair."""
    if len(pairs) % 2:
        raise SfodError(f"Overrides come in KEY VALUE pairs, but '{pairs[-1]}' stands alone.")
    stack = []
    for key, value in zip(pairs[::2], pairs[1::2]):
        for part in reversed(str(key).split(".")):
            value = {part: value}
        stack.append(value)
    return stack


def lookup(settings: Any, key: str) -> Any:
    """The value at a dotted key, or None."""
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as dotted keys. An empty mapping is a value."""
    flat = {}
    for key, value in node.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merge(node: CfgNode, settings: Settings, strict: bool = True, prefix: str = "") -> None:
    """Lay `settings` over `node`. Unless `strict`, keys that `node` lacks are skipped."""
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if key not in node:
            if strict:
                known = [prefix + other for other in node]
                raise SfodError(f"Unknown config key {name}. {nearest(name, known)}")
        elif not isinstance(node[key], CfgNode):
            node[key] = convert(value, node[key], name)
        elif not isinstance(value := _decode(value), dict):
            raise SfodError(f"{name} holds a mapping such as {{name: {{}}}}, not {value!r}.")
        elif name == "SFOD.CLASS_MAP":
            node[key].update({str(old): _class_name(new) for old, new in value.items()})
        elif node[key].is_new_allowed():
            _merge_components(node[key], value, name)
        else:
            merge(node[key], value, strict, f"{name}.")


def _class_name(value: Any) -> str | None:
    return None if value in (None, "null", "None") else str(value)


def _merge_components(node: CfgNode, settings: Settings, slot: str) -> None:
    for name, arguments in settings.items():
        arguments = _decode(arguments)
        if arguments is None:
            node[name] = None
            continue
        if not isinstance(arguments, dict):
            raise SfodError(
                f"{slot}.{name} takes a mapping of arguments ({{}} for none), or null to switch "
                f"it off, not {arguments!r}."
            )
        if slot in _SINGLE:
            node.update({other: None for other in node if other != name})
        merged = dict(node.get(name) or {})
        for key, value in arguments.items():
            key, value = str(key).lower(), _decode(value)
            if isinstance(value, dict) and isinstance(merged.get(key), dict):
                value = _deep_update(merged[key], value)
            merged[key] = _deep_update({}, value) if isinstance(value, dict) else value
        node[name] = CfgNode(merged, new_allowed=True)


def _deep_update(old: Settings, new: Settings) -> Settings:
    merged = dict(old)
    for key, value in new.items():
        value = _decode(value)
        nested = isinstance(value, dict)
        merged[key] = _deep_update(old.get(key) or {}, value) if nested else value
    return merged


def _decode(value: Any) -> Any:
    """Text as the Python literal that yacs would read, or else as YAML: `null`, `{p: 1}`."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        pass
    if value in ("null", "true", "false") or value.startswith(("{", "[")):
        return parse_yaml(value, f"the value {value[:80]!r}")
    return value


def convert(value: Any, old: Any, key: str) -> Any:
    """`value` as the type of the `old` one."""
    if isinstance(old, str) and value is not None and not isinstance(value, list | dict):
        return "" if value in ("''", '""') else str(value)
    new = _decode(value)
    if isinstance(old, list | tuple):
        if isinstance(new, str):  # a,b,c
            new = [part.strip() for part in new.split(",") if part.strip()]
        if isinstance(new, list | tuple | int | float):
            return type(old)(new if isinstance(new, list | tuple) else [new])
    elif type(old) is float and type(new) is int:
        return float(new)
    elif old is None or type(new) is type(old) or (new is None and key.startswith("SOLVER.WEIGHT")):
        return new
    raise SfodError(f"{key} takes a value like {old!r}, not {value!r}.")
