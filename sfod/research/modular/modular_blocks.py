"""Compositional modular blocks (Zhmoginov et al., 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.modeling.layers import Layer
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import stage, width


@LAYERS.register("modular_blocks")
class ModularBlocks(Layer):
    """Residual blocks of one shape, whose weights are each a soft mixture of shared templates.
    Once the templates are trained, a new domain changes only the mixtures.

    The paper builds a whole network of them. Here they follow one stage of a trained backbone,
    and start as the identity.
    """

    def __init__(
        self,
        model: Any,
        fresh: bool,
        after: str = "res3",
        blocks: int = 4,
        templates: int = 4,
        hidden: int = 32,
    ) -> None:
        super().__init__()
        channels, self.adapting = width(model, stage(model, after)), not fresh
        self.mixtures = nn.Parameter(torch.randn(blocks, templates))
        self.inner = nn.Parameter(
            torch.randn(templates, hidden, channels * 9) / (channels * 9) ** 0.5
        )
        self.outer = nn.Parameter(torch.zeros(templates, channels, hidden))
        stage(model, after).register_forward_hook(self._compose)

    def _compose(self, module: nn.Module, inputs: Any, x: Tensor) -> Tensor:
        for mixture in self.mixtures.softmax(dim=1):
            inner, outer = (torch.tensordot(mixture, bank, 1) for bank in (self.inner, self.outer))
            hidden = F.group_norm(F.conv2d(x, inner.unflatten(1, (-1, 3, 3)), padding=1), 1).relu()
            x = x + F.conv2d(hidden, outer[..., None, None])
        return x

    def scope(self, model: Any) -> None:
        self.requires_grad_(not self.adapting)
        self.mixtures.requires_grad_(True)
