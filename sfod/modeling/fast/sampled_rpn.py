"""An RPN's head at the sampled anchors alone.

Its loss reads a few hundred of an image's tens of thousands of anchors. So the pass over all of
them, which gives the proposals, needs no gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead
from torch import Tensor

from sfod.modeling.fast.convolution import FastConv2d


def can_sample(rpn: Any) -> bool:
    """Whether it is detectron2's own RPN with one 3×3 convolution, on sfod's faster layers."""
    head = rpn.rpn_head
    return type(rpn) is RPN and type(head) is StandardRPNHead and type(head.conv) is FastConv2d


def _patches(level: Tensor, places: Tensor) -> Tensor:
    """The 3×3 neighbourhoods [B, n, 9, C] of `places` [B, n], which count the positions of a map
    [B, C, H, W] row by row. They are zero outside the map, and for a place that is not in it."""
    batch, _, height, width = level.shape
    taps = torch.arange(9, device=level.device)
    y = places[..., None] // width + (taps // 3 - 1)
    x = places[..., None] % width + (taps % 3 - 1)
    on_level = ((places >= 0) & (places < height * width))[..., None]
    inside = on_level & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    images = torch.arange(batch, device=level.device)[:, None, None]
    rows = (images * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - 1)
    features = level.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, rows.flatten())
    return features.unflatten(0, rows.shape) * inside[..., None]


def head_at(head: Any, maps: Sequence[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Objectness [B, n] and deltas [B, n, 4] at `anchors` [B, n], indices over all levels."""
    shapes = head.objectness_logits.out_channels  # of the anchors at one position
    places, shape = (anchors // shapes), (anchors % shapes).flatten()
    patches: Any = 0
    for level in maps:
        patches = patches + _patches(level, places)
        places = places - level.shape[2] * level.shape[3]
    kernels = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
    hidden = head.conv.activation(F.linear(patches.flatten(2), kernels, head.conv.bias))
    hidden = hidden.flatten(0, 1)[..., None, None]
    rows = torch.arange(len(shape), device=shape.device)
    logits = head.objectness_logits(hidden).flatten(1)[rows, shape]
    deltas = head.anchor_deltas(hidden).reshape(len(shape), shapes, 4)[rows, shape]
    return logits.view(anchors.shape), deltas.view(*anchors.shape, 4)
