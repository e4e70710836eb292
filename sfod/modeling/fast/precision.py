"""Mixed precision, and the parts of a model that stay in float32 under it.

bfloat16 has 8 significant bits. It would move a box's x = 1101 to 1104, and it would round away
small differences between logits that share a large bias.
"""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import DeformConv, ModulatedDeformConv
from detectron2.modeling.poolers import ROIPooler
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

DEFORMABLE = (DeformConv, ModulatedDeformConv)
_TENSOR_CORES = (7, 0)  # the first compute capability at which float16 is fast

# What detectron2's heads, and sfod's classifier, call the layers that give logits and box deltas.
_OUTPUT_LAYERS = (
    "cls_score",
    "bbox_pred",
    "objectness_logits",
    "anchor_deltas",
    "ctrness",
    "predictor",
    "head",
)


def precision(cfg: CfgNode) -> str:
    """That of training and labelling: "float32", "bfloat16" or "float16"."""
    if cfg.SFOD.PRECISION != "auto":
        return cfg.SFOD.PRECISION
    if cfg.MODEL.DEVICE.startswith("cuda"):
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bfloat16"
        return "float16" if torch.cuda.get_device_capability() >= _TENSOR_CORES else "float32"
    fast = cfg.MODEL.DEVICE == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if fast else "float32"


def autocast(cfg: CfgNode) -> torch.autocast:
    """A context with that `precision`."""
    kind, name = torch.device(cfg.MODEL.DEVICE).type, precision(cfg)
    dtype = torch.float16 if name == "float16" else torch.bfloat16
    # A cast cached by a pass without gradient would cut the graph of a later one.
    return torch.autocast(kind, dtype, enabled=name != "float32", cache_enabled=False)


def keep_float32(model: nn.Module) -> None:
    """Make a model's output layers, RoI pooling and deformable convolutions ignore autocast."""
    for name, layer in model.named_modules():
        if isinstance(layer, ROIPooler):
            layer.register_forward_pre_hook(_pool_in_float32)
        elif isinstance(layer, DEFORMABLE):
            layer.forward = partial(_deform_in_float32, layer)
        elif isinstance(layer, nn.Linear | nn.Conv2d) and name.split(".")[-1] in _OUTPUT_LAYERS:
            run_in_float32(layer)


def run_in_float32(layer: nn.Module) -> None:
    """Make a layer with one input ignore autocast."""
    layer.forward = partial(_in_float32, layer)


def _pool_in_float32(pooler: nn.Module, inputs: tuple[list[Tensor], Any]) -> tuple[Any, Any]:
    """detectron2 casts the boxes to the type of the feature maps."""
    maps, boxes = inputs
    return [x.float() for x in maps], boxes


def _in_float32(layer: nn.Module, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return type(layer).forward(layer, x.float())


def _deform_in_float32(layer: Any, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
    """By torchvision's kernel, since detectron2's takes neither channels-last nor bfloat16."""
    settings = (layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation)
    with torch.autocast(x.device.type, enabled=False):
        mask = None if mask is None else mask.float()
        x = deform_conv2d(x.float(), offset.float(), *settings, mask)
    x = x if layer.norm is None else layer.norm(x)
    return x if layer.activation is None else layer.activation(x)
