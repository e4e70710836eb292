"""Faster equivalents of detectron2's layers, and what mixed precision must leave in float32.

The layers keep detectron2's keys and, to rounding, its results.
"""

from detectron2.layers import Conv2d, ROIAlign
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from torch import nn

from sfod.modeling.fast.batched_heads import (
    BatchedOutputLayers,
    BatchedPooler,
    BatchedRPN,
    CachedAnchors,
)
from sfod.modeling.fast.convolution import FastConv2d, FastPlainConv2d
from sfod.modeling.fast.roi_align import FastROIAlign
from sfod.modeling.fast.separate_norms import fold_separate_norms

_FASTER: dict[type, type] = {
    Conv2d: FastConv2d,
    nn.Conv2d: FastPlainConv2d,
    ROIAlign: FastROIAlign,
    DefaultAnchorGenerator: CachedAnchors,
    RPN: BatchedRPN,
    ROIPooler: BatchedPooler,
    FastRCNNOutputLayers: BatchedOutputLayers,
}


def accelerate(model: nn.Module) -> None:
    """Give each of a model's layers its faster class, where it has one."""
    for layer in model.modules():
        layer.__class__ = _FASTER.get(type(layer), type(layer))
    # sfod's research layers, which wrap and copy norms, never join another library's detector.
    if getattr(model, "is_from_library", False):
        fold_separate_norms(model)
