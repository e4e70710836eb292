"""Reading config files and recipes as plain data, without running any code from them."""

import math
import re
from functools import cache
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from sfod.errors import SfodError, nearest

Settings = dict[str, Any]  # the nested keys of one file, or of one KEY VALUE pair

_PACKAGE = Path(str(files("sfod")))
_MAX_FILES = 100  # that one config builds on
_MAX_GROWTH = 100_000  # characters that aliases may add to a document


def _expanded_size(node: yaml.Node, known: dict[int, float]) -> float:
    """A node's size in characters with its aliases written out; infinite if it holds itself."""
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if id(node) not in known:
        known[id(node)] = math.inf
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


class PlainLoader(yaml.SafeLoader):
    """The safe loader, plus the two Python tags that detectron2's own files use."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > node.end_mark.index + _MAX_GROWTH:
            raise yaml.YAMLError("its aliases expand to far more than any config holds")
        return super().construct_document(node)


def _anchor_sizes(loader: PlainLoader, node: yaml.SequenceNode) -> list[list[float]]:
    """detectron2's RetinaNet configs compute their anchors with `eval`. Read that one formula."""
    formula = "".join(str(loader.construct_sequence(node)[0]).split())
    match = re.fullmatch(
        r"\[\[x,x\*2\*\*\(1\.0/3\),x\*2\*\*\(2\.0/3\)\]forxin\[([\d,]+)]]", formula
    )
    if not match:
        raise yaml.YAMLError(f"sfod does not run code from a config. Write out {formula}")
    return [[int(x) * 2 ** (i / 3) for i in range(3)] for x in re.findall(r"\d+", match[1])]


PlainLoader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _anchor_sizes)
PlainLoader.add_constructor(
    "tag:yaml.org,2002:python/tuple", PlainLoader.yaml_constructors["tag:yaml.org,2002:seq"]
)


def parse_yaml(text: str | bytes, origin: object, loader: type[PlainLoader] = PlainLoader) -> Any:
    """A YAML document as plain data. `origin` names it in an error."""
    try:
        return yaml.load(text, Loader=loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SfodError(f"Cannot read {origin} as plain YAML: {error}") from error


def read_yaml(path: Path) -> Settings:
    """One YAML file that holds a mapping."""
    content = parse_yaml(path.read_bytes(), path)
    if not isinstance(content, dict):
        raise SfodError(f"{path} must hold a YAML mapping of keys to values.")
    return content


def is_lazy_config(path: Path) -> bool:
    """Whether it is a LazyConfig: a .py file, or a YAML dump of one."""
    if path.suffix in (".yaml", ".yml") and path.is_file():
        return bool(re.search(rb"^[^#\n]*\b_target_\W?:", path.read_bytes(), re.M))
    return path.suffix == ".py"


def read_with_bases(path: Path, parents: tuple[Path, ...] = ()) -> list[Settings]:
    """A config file after the one or several files that it builds on through `_BASE_`."""
    if not path.is_file():
        named = f", the _BASE_ of {parents[-1]}" if parents else ""
        raise SfodError(f"No config file at {path.absolute()}{named}.")
    if path.resolve() in parents:
        raise SfodError(f"{path} is its own _BASE_.")
    if is_lazy_config(path):
        raise SfodError(
            f"{path} is a LazyConfig, which can only describe the model of adapt, evaluate, "
            f"predict, suggest or export. This takes a YAML config with keys such as MODEL.WEIGHTS."
        )
    settings, stack = read_yaml(path), []
    bases = settings.pop("_BASE_", None) or []
    for base in bases if isinstance(bases, list) else [bases]:
        stack += read_with_bases(
            path.parent / Path(str(base)).expanduser(), (*parents, path.resolve())
        )
        if len(stack) > _MAX_FILES:
            raise SfodError(f"{path} builds on more than {_MAX_FILES} files through _BASE_.")
    return [*stack, settings]


def read_config(config: str | Path | CfgNode | Settings) -> list[Settings]:
    """A config file after those that it builds on, or a config in memory as if it were a file."""
    if isinstance(config, CfgNode):
        return [parse_yaml(config.dump(), "the config")]
    return [config] if isinstance(config, dict) else read_with_bases(Path(config))


@cache
def _recipe_paths() -> dict[str, Path]:
    paths = chain(_PACKAGE.glob("recipes/[!_]*.yaml"), _PACKAGE.glob("research/*/*.yaml"))
    return {path.stem: path for path in paths}


def recipe_names() -> list[str]:
    """The recipes that ship with sfod: the main ones, and those of the research catalogue."""
    return sorted(_recipe_paths())


def recipe_files(name: str) -> list[Settings]:
    """A recipe, by name or file, after the files and the shipped recipe that it builds on."""
    if not name:
        return []
    if name.endswith((".yaml", ".yml")):
        path = Path(name)
    elif name in recipe_names():
        path = _recipe_paths()[name]
    else:
        raise SfodError(f"Unknown method '{name}'. {nearest(name, recipe_names())}")
    stack = []
    for settings in read_with_bases(path):
        for key in ("SFOD", "TASKS"):
            if not isinstance(settings.get(key) or {}, dict):
                raise SfodError(f"In the recipe {path}, {key} must hold a mapping of keys.")
        if under := (settings.get("SFOD") or {}).pop("RECIPE", None):
            if under not in recipe_names():
                raise SfodError(f"{path} cannot extend '{under}'. {nearest(under, recipe_names())}")
            stack += recipe_files(under)
        stack.append(settings)
    return stack


def read_recipe(
    name: str, task: str, trained: bool = False, has_features: bool = True
) -> list[Settings]:
    """`recipe_files`, each followed by its `TASKS` section for `task`. Two parts of that section
    may follow it: `FINE_TUNING` if the run starts from a `trained` model, and `WITHOUT_FEATURES`
    for a detector that gives no RoI features."""
    stack = []
    for settings in recipe_files(name):
        tasks = settings.pop("TASKS", {task: {}})
        if task not in tasks:
            raise SfodError(f"The method '{name}' is for {' and '.join(tasks)}, not {task}.")
        section = dict(tasks[task] or {})
        fine_tuning, plain = (section.pop(x, {}) for x in ("FINE_TUNING", "WITHOUT_FEATURES"))
        stack += [settings, section, fine_tuning if trained else {}, {} if has_features else plain]
    return stack


def recipe_summary(name: str) -> str:
    """The comment on a shipped recipe's first line."""
    return _recipe_paths()[name].read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
