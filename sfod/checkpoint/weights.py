"""A plain model's weights: from other tools' checkpoints and sfod's, and back to a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from sfod.checkpoint.pretrained import SCHEME, load_imagenet
from sfod.checkpoint.serialization import FORMAT_VERSION, NO_CODE, read_file, save_file
from sfod.checkpoint.unsupported import refuse_unsupported
from sfod.data.dataset import require
from sfod.errors import SfodError, some
from sfod.modeling import TimmClassifier
from sfod.modeling.adapters import huggingface_files
from sfod.modeling.adapters.huggingface import HuggingFaceDetector
from sfod.modeling.adapters.library import LibraryDetector
from sfod.modeling.build import build_plain, load_strictly
from sfod.modeling.layers import attach
from sfod.registry import enabled

IN_MEMORY = "a model in memory"


@dataclass
class Weights:
    """What a `MODEL.WEIGHTS` holds. `state` is None for ImageNet weights by name, and for none.

    Attributes:
        layers: the arguments of the `SFOD.LAYERS` that the model carries, by name.
        pixel_range: the values that became 0 and 255, if its images had more than 8 bits.
        lineage: one entry for each of sfod's runs that led to these weights, oldest first.
        backbone_only: detectron2's ImageNet files, whose keys are matched by their endings.
    """

    origin: str
    state: dict[str, Tensor] | None = None
    classes: Sequence[str] = ()
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    source_statistics: Mapping[str, Tensor] = field(default_factory=dict)
    selection: str = "as given"
    layers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    backbone_only: bool = False
    pixel_range: Sequence[float] = ()
    lineage: Sequence[Mapping[str, Any]] = ()

    @property
    def trained(self) -> bool:
        """Whether these are the weights of a whole model."""
        return self.state is not None and not self.backbone_only


def read_weights(origin: str) -> Weights:
    """Read `MODEL.WEIGHTS`. Of a teacher-student checkpoint, the teacher."""
    if not origin or origin.startswith(SCHEME):
        return Weights(origin)
    if origin.startswith(huggingface_files.SCHEME):
        model = HuggingFaceDetector(name=origin.removeprefix(huggingface_files.SCHEME))
        classes = huggingface_files.class_names(model.network.config)
        return Weights(origin, dict(model.state_dict()), classes)
    path = Path(origin).expanduser()
    if "://" in origin:
        try:
            path = Path(PathManager.get_local_path(origin))
        except (OSError, AssertionError) as error:
            raise SfodError(f"Cannot download {origin}: {error}") from error
    config = Path("configs", f"{path.parent.name}.yaml")
    train = (
        f"Train them with `sfod train --config-file {config}`, or give"
        if config.exists()
        else "Give"
    )
    require(path, "the weights", f"{train} a .pth or .pkl file of your own.")
    refuse_unsupported(path)
    content = read_file(path)
    if not isinstance(content, dict):
        raise SfodError(f"{path} holds a {type(content).__name__}, not named weights.")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise SfodError(f"{path} was written by a newer sfod. Upgrade sfod to read it.")
    return _from_content(origin, path, content)


def weights_in_memory(model: nn.Module | Mapping[str, Any]) -> Weights:
    """A copy of the weights of a built model or a state dict."""
    if isinstance(model, Mapping):
        weights = _from_content(IN_MEMORY, Path(IN_MEMORY), dict(model))
    else:  # a run's `model` remembers what its file held besides the weights
        recorded = getattr(model, "sfod_weights", Weights(IN_MEMORY))
        weights = replace(recorded, origin=IN_MEMORY, state=_unwrap(dict(model.state_dict())))
    state = weights.state or {}
    return replace(weights, state={k: v.detach().to("cpu", copy=True) for k, v in state.items()})


def _from_content(origin: str, path: Path, content: dict[str, Any]) -> Weights:
    parts = [content[key] for key in ("ema", "model", "state_dict", "blobs") if key in content]
    arrays = next(filter(None, map(_arrays, [*parts, content])), None)
    if arrays is None:
        held = next((x.replaces for x in (*parts, content) if hasattr(x, "replaces")), None)
        what = f"a pickled {held} in place of named weights" if held else "no named weights"
        raise SfodError(f"{path} holds {what}. Save the model's state_dict(); {NO_CODE}")
    return Weights(
        origin,
        _unwrap(
            {key: v if isinstance(v, Tensor) else torch.tensor(v) for key, v in arrays.items()}
        ),
        content.get("classes", ()),
        content.get("preprocessing", {}),
        content.get("source_statistics", {}),
        content.get("selection", "as given"),
        content.get("layers", {}),
        path.suffix == ".pkl" and content.get("matching_heuristics", "model" not in content),
        content.get("pixel_range", ()),
        content.get("lineage", ()),
    )


def _arrays(state: Any) -> dict[str, Tensor | np.ndarray]:
    items = state.items() if isinstance(state, dict) else ()
    return {key: value for key, value in items if isinstance(value, Tensor | np.ndarray)}


def _unwrap(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The plain model inside the wrappers of torch.compile, DDP, ALDI, Adaptive Teacher or sfod's
    resume files."""
    state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    if "exports_student" in state:  # its teacher is fixed
        state = {key: value for key, value in state.items() if not key.startswith("teacher.")}
    for prefix in ("module.", "model.", "modelTeacher.", "teacher.", "student.", "module."):
        inner = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        state = inner or state
    return {
        k: v for k, v in state.items() if not k.startswith(("D_img.", "img_align.", "ins_align."))
    }


def preprocessing(cfg: CfgNode) -> dict[str, Any]:
    """The settings that weights are useless without."""
    return {
        "INPUT.FORMAT": cfg.INPUT.FORMAT,
        "MODEL.PIXEL_MEAN": [float(x) for x in cfg.MODEL.PIXEL_MEAN],
        "MODEL.PIXEL_STD": [float(x) for x in cfg.MODEL.PIXEL_STD],
    }


def inherit_pixel_range(cfg: CfgNode, weights: Weights) -> None:
    """Unless `SFOD.PIXEL_RANGE` is given, set it to the range that `weights` were trained with."""
    cfg.SFOD.PIXEL_RANGE = cfg.SFOD.PIXEL_RANGE or list(weights.pixel_range)


def load_model(cfg: CfgNode, weights: Weights, trained: bool = True) -> Any:
    """The plain model in evaluation mode. If `trained`, the weights must cover all of it."""
    if trained and not weights.trained:
        given = f"'{weights.origin}' holds only a backbone" if weights.origin else "none are given"
        raise SfodError(f"This needs a trained model's weights, but {given}. Set MODEL.WEIGHTS.")
    for key, value in preprocessing(cfg).items():
        if weights.preprocessing.get(key, value) != value:
            raise SfodError(
                f"{weights.origin} was trained with {key} {weights.preprocessing[key]}, but the "
                f"config has {value}."
            )
    model = build_plain(cfg)
    named = enabled(cfg.SFOD.LAYERS)
    carried = {name: {**stored, **named.get(name, {})} for name, stored in weights.layers.items()}
    attach(cfg, model, carried, fresh=False)
    if weights.state is not None:
        state: Mapping[str, Tensor] = weights.state
        if weights.backbone_only:
            state = _complete(model, weights.state)
        if isinstance(model, TimmClassifier | LibraryDetector):
            state = model.own_keys(state)
        load_strictly(model, state, weights.origin)
    elif weights.origin:
        load_imagenet(cfg, model)
    return model.eval()


def _complete(model: Any, backbone: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's fresh weights with a Caffe2-style ImageNet backbone laid over them."""
    own = model.state_dict()
    caffe2 = any(key.endswith("_w") for key in backbone)
    backbone = {key: value for key, value in backbone.items() if not key.endswith("_momentum")}
    matched = align_and_update_state_dicts(own, backbone, c2_conversion=caffe2)
    trunk = [k for k in own if k.endswith("weight") and (".stem." in k or ".res" in k)]
    if missing := [key for key in trunk if key not in matched]:
        raise SfodError(f"The ImageNet weights do not fit the backbone. Missing: {some(missing)}")
    return {key: matched.get(key, value) for key, value in own.items()}


def export(cfg: CfgNode, weights: Weights) -> None:
    """Write a plain detectron2 checkpoint at `weights.origin`."""
    save_file(
        Path(weights.origin),
        {
            "model": weights.state,
            "classes": list(weights.classes),
            "preprocessing": preprocessing(cfg),
            "source_statistics": dict(weights.source_statistics),
            "started_from": cfg.MODEL.WEIGHTS,
            "selection": weights.selection,
            "layers": dict(weights.layers),
            "pixel_range": list(weights.pixel_range),
            "lineage": list(weights.lineage),
        },
    )
