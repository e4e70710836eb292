"""Layers that act on style: the mean and deviation of each channel over an image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sfod.data.views import chance
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.layers import Layer
from sfod.research.shared.model_parts import stage


def style_of(batch: Batch, x: Tensor) -> Tensor:
    """[N, 2, C]: mean and standard deviation."""
    mean, variance = batch.moments(x)
    return torch.stack([mean, (variance + 1e-6).sqrt()], dim=1)


def restyle(x: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Maps [N, C, H, W] moved from one style [N, 2, C] to another: AdaIN."""
    scale = new[:, 1] / old[:, 1]
    shift = new[:, 0] - scale * old[:, 0]
    return torch.addcmul(shift[..., None, None].to(x), x, scale[..., None, None].to(x))


def partners(count: int, device: torch.device) -> Tensor:
    """A random permutation [count] without fixed points, which would waste a small batch."""
    order = torch.randperm(count, device=device)
    return order.roll(1)[order.argsort()]


class StyleShuffle(Layer):
    """In training, changes the style of the named stages' outputs with probability `p`."""

    stays = False

    def __init__(self, model: Any, batch: Batch, after: Sequence[str], p: float) -> None:
        super().__init__()
        self.batch, self.p = batch, p
        for name in after:
            stage(model, name).register_forward_hook(self._hook)

    def _hook(self, module: nn.Module, inputs: Any, x: Tensor) -> Tensor:
        return self.shuffle(x) if self.training and chance(self.p) else x

    def shuffle(self, x: Tensor) -> Tensor:
        raise NotImplementedError
