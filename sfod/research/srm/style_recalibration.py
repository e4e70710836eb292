"""The style-based recalibration module (Lee et al., ICCV 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import stages
from sfod.modeling.layers import Layer
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import width
from sfod.research.shared.style import style_of


class _Gate(nn.Module):
    def __init__(self, batch: Batch, channels: int) -> None:
        super().__init__()
        self.batch = batch
        self.weight = nn.Parameter(torch.zeros(2, channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, module: nn.Module, inputs: Any, x: Tensor) -> Tensor:
        logits = (style_of(self.batch, x) * self.weight).sum(dim=1) + self.bias
        return x * (2 * logits.sigmoid())[..., None, None].to(x)


@LAYERS.register("srm")
class StyleRecalibration(Layer):
    """SRM (Lee et al., ICCV 2019): each residual branch's channels are gated by their style.

    This is a variant for trained networks and small batches: a bias stands in for the gate's
    batch norm, and the gate is doubled, so that it starts as the identity.
    """

    def __init__(self, model: Any, batch: Batch) -> None:
        super().__init__()
        self.gates = nn.ModuleList()
        residual: list[Any] = [module for name, module in stages(model).items() if name != "stem"]
        if not residual:
            raise SfodError("SRM needs a ResNet.")
        for block in (block for blocks in residual for block in blocks):
            last = next(n for n in ("bn3", "conv3", "bn2", "conv2") if hasattr(block, n))
            self.gates.append(_Gate(batch, width(model, block)))
            getattr(block, last).register_forward_hook(self.gates[-1])
