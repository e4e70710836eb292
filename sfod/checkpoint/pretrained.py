"""ImageNet weights for a backbone, fetched by their timm name."""

import re
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from sfod.errors import SfodError
from sfod.modeling.adapters.parts import trunk
from sfod.modeling.adapters.timm_classifier import TimmClassifier
from sfod.modeling.build import load_strictly

SCHEME = "timm://"

# timm's ResNet keys -> detectron2's.
_RESNET = (
    (r"^conv1\.", "stem.conv1."),
    (r"^bn1\.", "stem.conv1.norm."),
    (r"^layer(\d)\.", lambda match: f"res{int(match[1]) + 1}."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)


def load_imagenet(cfg: CfgNode, model: Any) -> None:
    """Start `model` from `MODEL.WEIGHTS: timm://NAME`. Layers that ImageNet lacks stay random."""
    name = cfg.MODEL.WEIGHTS.removeprefix(SCHEME)
    strided = "resnet" in cfg.MODEL.BACKBONE.NAME and cfg.MODEL.RESNETS.STRIDE_IN_1X1
    if cfg.INPUT.FORMAT != "RGB" or (strided and not isinstance(model, TimmClassifier)):
        raise SfodError(f"{name} needs INPUT.FORMAT RGB and MODEL.RESNETS.STRIDE_IN_1X1 False.")
    load_backbone(model, fetch_weights(name), name)


def load_backbone(model: Any, state: Mapping[str, Tensor], origin: str) -> None:
    """Load a timm network into the backbone, strictly, and its top layers into the RoI head."""
    if not isinstance(model, TimmClassifier):
        renamed = {}
        for key, value in state.items():
            for pattern, new in _RESNET:
                key = re.sub(pattern, new, key)
            renamed[key] = value
        state = renamed
    stages = {key.split(".")[0] for key in trunk(model).state_dict()}
    in_trunk = {key: value for key, value in state.items() if key.split(".")[0] in stages}
    load_strictly(trunk(model), in_trunk, origin)

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

    heads = getattr(model, "roi_heads", None)
    if hasattr(heads, "res5"):
        load_strictly(model.roi_heads.res5, under("res5."), origin)
    elif heads is not None and (layers := under("pre_logits.")):  # VGG's fc6 and fc7
        flat = {
            key: value.flatten(1) if value.dim() > 1 else value for key, value in layers.items()
        }
        load_strictly(heads.box_head, flat, origin)


def fetch_weights(name: str) -> dict[str, Tensor]:
    """A timm network's state, without its classifier."""
    import timm  # slow to import, and adaptation does without it

    try:
        return timm.create_model(name, pretrained=True, num_classes=0).state_dict()
    except Exception as error:  # the hub's client has many kinds of its own
        raise SfodError(
            f"Cannot fetch the weights '{name}' through timm: {str(error).splitlines()[0]}\n"
            f"Check the name and the connection to huggingface.co, or give MODEL.WEIGHTS a file."
        ) from error
