"""Convolutions that pick their algorithm and absorb their norm."""

from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfod.modeling.fast.winograd import pays, winograd


def is_affine(norm: Any) -> bool:
    """Whether a norm only scales and shifts by stored values, and nobody watches its input."""
    stored = isinstance(norm, FrozenBatchNorm2d) or (
        isinstance(norm, _BatchNorm) and not norm.training and norm.track_running_stats
    )
    return (
        stored and norm.weight is not None and not (norm._forward_pre_hooks or norm._forward_hooks)
    )


def fold(convolution: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of both layers."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    centre = norm.running_mean if convolution.bias is None else norm.running_mean - convolution.bias
    return convolution.weight * scale[:, None, None, None], norm.bias - centre * scale


class FastPlainConv2d(nn.Conv2d):
    """PyTorch's convolution, by Winograd's algorithm where that is faster."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        settings = (self.stride, self.padding, self.dilation, self.groups, self.padding_mode)
        float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if settings == (*[(1, 1)] * 3, 1, "zeros") and float32 and pays(input, weight):
            return winograd(input, weight, bias)
        return super()._conv_forward(input, weight, bias)


class FastConv2d(FastPlainConv2d, Conv2d):
    """Folds a norm with stored statistics into the weights on each call, so that its scale and
    shift still train, and its input is neither written nor kept for the backward pass.

    On a GPU, PyTorch's batch norm is left as it is: it is one kernel, and folding takes six.
    """

    norm: Any
    activation: Any

    def forward(self, x: Tensor) -> Tensor:
        if is_affine(self.norm) and (x.is_cpu or isinstance(self.norm, FrozenBatchNorm2d)):
            x = self._conv_forward(x, *fold(self, self.norm))
        else:
            x = self._conv_forward(x, self.weight, self.bias)
            x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)
