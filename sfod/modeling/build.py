"""Building the user's plain model and loading weights into it, whole or not at all."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY
from torch import Tensor, nn

from sfod.config.yaml_files import is_lazy_config
from sfod.errors import SfodError, nearest, some
from sfod.modeling.adapters import Pass, lazy_config
from sfod.modeling.fast import accelerate
from sfod.modeling.fast.precision import keep_float32
from sfod.registry import ADAPTERS

# Keys that hold nothing learnt, and that versions of detectron2 save or leave out.
_INCIDENTAL = ("num_batches_tracked", "pixel_mean", "pixel_std", "cell_anchors", "loss_normalizer")


def adapter_for(cfg: CfgNode) -> type[Pass]:
    """The adapter of the config's plain model."""
    adapter: Any = ADAPTERS[cfg.SFOD.DETECTOR]
    return adapter


def build_plain(cfg: CfgNode) -> Any:
    """`build_stock` with sfod's faster layers, ready for mixed precision, on `MODEL.DEVICE`."""
    model = build_stock(cfg)
    if cfg.SFOD.FAST_KERNELS:
        accelerate(model)
    keep_float32(model)
    return model.to(cfg.MODEL.DEVICE, memory_format=torch.channels_last)


def build_stock(cfg: CfgNode) -> Any:
    """The model that `SFOD.DETECTOR` and `SFOD.MODEL` name, before its weights are loaded."""
    if is_lazy_config(Path(cfg.SFOD.MODEL)):
        return lazy_config.build(cfg)
    if cfg.MODEL.BACKBONE.NAME not in BACKBONE_REGISTRY:
        name, known = cfg.MODEL.BACKBONE.NAME, dict(BACKBONE_REGISTRY)
        raise SfodError(f"Unknown backbone '{name}'. {nearest(name, known)}")
    if cfg.MODEL.PROPOSAL_GENERATOR.NAME in ("PrecomputedProposals", "RRPN"):
        raise SfodError("sfod cannot run a detector with precomputed proposals or rotated boxes.")
    resnet = cfg.MODEL.RESNETS
    if cfg.MODEL.DEVICE == "cpu" and resnet.DEFORM_MODULATED and any(resnet.DEFORM_ON_PER_STAGE):
        raise SfodError("Modulated deformable convolutions need a GPU, and MODEL.DEVICE is cpu.")
    try:
        return META_ARCH_REGISTRY.get(cfg.SFOD.DETECTOR)(cfg)
    except (KeyError, AssertionError) as error:
        raise SfodError(f"detectron2 cannot build the config's model: {error}") from error


def load_strictly(model: nn.Module, state: Mapping[str, Tensor], origin: str) -> None:
    """Load every weight, or raise and name the keys that do not fit."""
    own = model.state_dict()
    wanted, given = (
        {key: value for key, value in keys.items() if not any(part in key for part in _INCIDENTAL)}
        for keys in (own, state)
    )
    problems = {
        "Missing": [key for key in wanted if key not in given],
        "Not in the model": [key for key in given if key not in wanted],
        "Another shape": [
            f"{key} {list(value.shape)} for {list(wanted[key].shape)}"
            for key, value in given.items()
            if key in wanted and value.shape != wanted[key].shape
        ],
        "Not finite": [key for key, value in given.items() if not value.isfinite().all()],
    }
    if any(problems.values()):
        lines = [f"{kind}: {some(keys, 4)}" for kind, keys in problems.items() if keys]
        advice = "Use the config that these weights were trained with."
        if any(key.startswith("backbone.body.") for key in given):
            advice = "They are torchvision's: give --model torchvision://NAME for --config-file."
        elif origin.endswith(".safetensors"):
            advice += " Of a Hugging Face model, give only its folder, as --model."
        raise SfodError("\n".join([f"{origin} does not fit the config's model.", *lines, advice]))
    own.update({key: value for key, value in state.items() if key in own})
    model.load_state_dict(own)
