"""The `--model` option and LazyConfigs, as config settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sfod.checkpoint.model_zoo import find_in_zoo, in_zoo_folder
from sfod.checkpoint.weights import Weights, read_weights
from sfod.config.merge import convert, lookup
from sfod.config.yaml_files import Settings, is_lazy_config
from sfod.errors import SfodError
from sfod.modeling.adapters import huggingface_files, lazy_config, torchvision
from sfod.modeling.adapters.huggingface import HuggingFaceDetector

_FCOS_MIN_SCORE = 0.2  # its usual cut for AP, which is no operating threshold


def find_model(
    config_file: str | Path | CfgNode | None,
    name: str | Path | None,
    weights: Weights | None,
    overrides: Sequence[Any],
) -> tuple[str | Path | CfgNode | Settings, str]:
    """The config of a user's model, and the origin of its weights if the `name` brings some.

    Args:
        name: a Hugging Face name or folder, `torchvision://NAME`, or a name in detectron2's zoo.
        weights: those that the user gives.
    """
    if config_file is not None and name is None:
        return _from_file(config_file, overrides), ""
    if config_file is not None or name is None:
        raise SfodError("Give either --model, or --config-file and --weights.")
    name, path = str(name), Path(name).expanduser()
    if name.startswith(torchvision.SCHEME):
        if weights is None or weights.state is None:
            raise SfodError(f"{name} needs your --weights: a state dict of that model.")
        return _completed(torchvision.describe(name, weights.state), name), ""
    if path.is_file():
        _refuse_file(path)
    if not path.is_dir() and in_zoo_folder(name):
        config, origin = find_in_zoo(name)
        return _from_file(config, overrides), origin
    if path.is_dir():
        name = str(path.resolve())
    elif path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise SfodError(f"--model names no folder at {path.absolute()}.")
    settings = HuggingFaceDetector(name=name).describe()
    return _completed(settings, name), huggingface_files.SCHEME + name


def _refuse_file(path: Path) -> None:
    if path.suffix in (".py", ".yaml", ".yml"):
        raise SfodError(f"{path} is a config. Give it as --config-file, with --weights.")
    if path.with_name("config.json").exists():
        raise SfodError(f"A Hugging Face model is named by its folder: --model {path.parent}")
    read_weights(str(path))  # which names the kinds of file that sfod cannot take
    raise SfodError(
        f"{path} holds weights alone. Give it as --weights, with the --config-file of a detectron2 "
        f"model or with --model torchvision://NAME."
    )


def _from_file(
    config: str | Path | CfgNode, overrides: Sequence[Any]
) -> str | Path | CfgNode | Settings:
    if isinstance(config, CfgNode) or not is_lazy_config(Path(config)):
        return config
    imports = dict(zip(overrides[::2], overrides[1::2])).get("SFOD.IMPORTS", [])
    settings = lazy_config.describe(Path(config), convert(imports, [], "SFOD.IMPORTS"))
    return _completed(settings, str(Path(config).resolve()))


def _completed(settings: Settings, name: str) -> Settings:
    """An adapter's description of a model, with what all such models share."""
    settings["INPUT"] = {"FORMAT": "RGB"} | settings["INPUT"]
    settings["SFOD"] = {"MODEL": name}
    is_fcos = lookup(settings, "MODEL.META_ARCHITECTURE") == "FCOS" or "://fcos" in name
    if is_fcos and lookup(settings, "MODEL.ROI_HEADS.SCORE_THRESH_TEST") <= _FCOS_MIN_SCORE:
        settings["SFOD"]["OPERATING_THRESHOLD"] = 0.5
    return settings
