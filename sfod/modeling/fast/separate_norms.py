"""Folding FrozenBN into the convolution before it, where the two are separate layers.

detectron2's convolutions own their norm, but those of torchvision, timm and transformers do not.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from sfod.modeling.fast.convolution import FastPlainConv2d, fold, is_affine

# What those libraries' ResNets call a convolution, and the norm that alone takes its output.
_NORM_NAMES = {"conv1": "bn1", "conv2": "bn2", "conv3": "bn3", "convolution": "normalization"}


class FoldedNorm(FrozenBatchNorm2d):
    """Leaves its work to the `FoldingConv2d` before it, unless a hook watches its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x if is_affine(self) else super().forward(x)


class FoldingConv2d(FastPlainConv2d):
    """Does the work of the `FoldedNorm` after it.

    Attributes:
        next_layer: looks that layer up, since `thaw` may replace it.
    """

    next_layer: Callable[[], nn.Module]

    def forward(self, x: Tensor) -> Tensor:
        norm = self.next_layer()
        if isinstance(norm, FoldedNorm) and is_affine(norm):
            return self._conv_forward(x, *fold(self, norm))
        return super().forward(x)


def fold_separate_norms(model: nn.Module) -> None:
    """Pair each `FastPlainConv2d` with a FrozenBN layer that is known to follow it."""
    for parent in model.modules():
        for (name, layer), (next_name, next_layer) in pairwise(parent.named_children()):
            follows = type(parent) is nn.Sequential or _NORM_NAMES.get(name) == next_name
            if follows and type(layer) is FastPlainConv2d and type(next_layer) is FrozenBatchNorm2d:
                layer.__class__, next_layer.__class__ = FoldingConv2d, FoldedNorm
                vars(layer)["next_layer"] = partial(getattr, parent, next_name)
