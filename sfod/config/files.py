"""Reading config files and recipes as plain data, without running any code from them."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from sfod.errors import SfodError, nearest

Layer = dict[str, Any]

RECIPES = Path(str(files("sfod") / "recipes"))


class _Loader(yaml.SafeLoader):
    """The safe loader, plus the two Python tags that detectron2's own files use."""


def _anchor_sizes(loader: _Loader, node: yaml.SequenceNode) -> list[list[float]]:
    """detectron2's RetinaNet configs compute their anchors with `eval`. Read that one formula."""
    formula = "".join(str(loader.construct_sequence(node)[0]).split())
    match = re.fullmatch(
        r"\[\[x,x\*2\*\*\(1\.0/3\),x\*2\*\*\(2\.0/3\)\]forxin\[([\d,]+)]]", formula
    )
    if not match:
        raise yaml.YAMLError(f"sfod does not run code from a config. Write out {formula}")
    return [[int(x) * 2 ** (i / 3) for i in range(3)] for x in re.findall(r"\d+", match[1])]


_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _anchor_sizes)
_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"]
)


def read_yaml(path: Path) -> Layer:
    """One YAML file that holds a mapping."""
    try:
        content = yaml.load(path.read_bytes(), Loader=_Loader)
    except yaml.YAMLError as error:
        raise SfodError(f"Cannot read {path} as plain YAML: {error}") from error
    if not isinstance(content, dict):
        raise SfodError(f"{path} must hold a YAML mapping of keys to values.")
    return content


def read_layers(path: Path, chain: tuple[Path, ...] = ()) -> list[Layer]:
    """A config file after the files that it builds on through `_BASE_`."""
    if not path.is_file():
        named = f", the _BASE_ of {chain[-1]}" if chain else ""
        raise SfodError(f"No config file at {path.absolute()}{named}.")
    if path.resolve() in chain:
        raise SfodError(f"{path} is its own _BASE_.")
    layer = read_yaml(path)
    base = layer.pop("_BASE_", None)
    if base is None:
        return [layer]
    return [*read_layers(path.parent / Path(base).expanduser(), (*chain, path.resolve())), layer]


def recipe_names() -> list[str]:
    """The recipes that ship with sfod."""
    return sorted(path.stem for path in RECIPES.glob("[!_]*.yaml"))


def read_recipe(name: str, task: str) -> list[Layer]:
    """A recipe, by name or file, with its `TASKS` section for `task` laid over each file."""
    if not name:
        return []
    if name.endswith((".yaml", ".yml")):
        path = Path(name)
    elif name in recipe_names():
        path = RECIPES / f"{name}.yaml"
    else:
        raise SfodError(f"Unknown method '{name}'. {nearest(name, recipe_names())}")
    layers = []
    for layer in read_layers(path):
        if under := (layer.get("SFOD") or {}).pop("RECIPE", None):  # a recipe that extends one
            if under not in recipe_names():
                raise SfodError(f"{path} cannot extend '{under}'. {nearest(under, recipe_names())}")
            layers += read_recipe(under, task)
        tasks = layer.pop("TASKS", {task: {}})
        if task not in tasks:
            raise SfodError(f"The method '{name}' is for {' and '.join(tasks)}, not {task}.")
        layers += [layer, tasks[task] or {}]
    return layers


def recipe_summary(name: str) -> str:
    """The comment on a shipped recipe's first line."""
    return (RECIPES / f"{name}.yaml").read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
