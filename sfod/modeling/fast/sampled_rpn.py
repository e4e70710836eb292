"""An RPN's losses, from its head at the sampled anchors alone.

They read a few hundred of an image's tens of thousands of anchors. So the pass over all of them,
which gives the proposals, needs no gradient.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.structures import Boxes, pairwise_iou
from detectron2.utils.memory import retry_if_cuda_oom
from torch import Tensor

from sfod.modeling.boxes import best_overlap, gather_boxes, pad_batch, sample
from sfod.modeling.fast.batched_heads import BatchedRPN
from sfod.modeling.fast.convolution import FastConv2d

ANCHOR_IGNORE_IOU = 0.3  # below it, detectron2 calls an anchor background


def can_sample(rpn: Any) -> bool:
    """Whether it is detectron2's own RPN in its usual form, on sfod's faster layers."""
    if not (type(rpn) is BatchedRPN and type(rpn.rpn_head) is StandardRPNHead):
        return False
    return (
        type(rpn.rpn_head.conv) is FastConv2d
        and rpn.box_reg_loss_type == "smooth_l1"
        and rpn.anchor_boundary_thresh < 0
        and list(rpn.anchor_matcher.labels) == [0, -1, 1]
        and rpn.anchor_matcher.allow_low_quality_matches
    )


def _patches(maps: Sequence[Tensor], places: Tensor) -> Tensor:
    """The 3×3 neighbourhoods [B, n, 9, C] of `places` [B, n], zero outside their maps.

    Places count the positions of the maps [B, C, H, W] row by row, and one map after another.
    """
    starts = accumulate((x.shape[2] * x.shape[3] for x in maps), initial=0)
    table = torch.tensor([[start, *x.shape[2:]] for start, x in zip(starts, maps)])
    table = table.to(places.device, non_blocking=True)
    places = places[..., None]
    level = (places >= table[1:, 0]).sum(dim=2)
    start, height, width = table[level].split(1, dim=2)
    taps = torch.arange(9, device=places.device)
    y = (places - start) // width + (taps // 3 - 1)
    x = (places - start) % width + (taps % 3 - 1)
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    features = torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], dim=1)
    images = torch.arange(len(places), device=places.device)[:, None, None]
    rows = images * features.shape[1] + (start + y * width + x) * inside
    found = features.flatten(0, 1).index_select(0, rows.flatten())
    return found.unflatten(0, rows.shape) * inside[..., None]


def _head_at(head: Any, maps: Sequence[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Objectness [B, n] and deltas [B, n, 4] at `anchors` [B, n], indices over all levels."""
    shapes = head.objectness_logits.out_channels  # of the anchors at one position
    patches, shape = _patches(maps, anchors // shapes), (anchors % shapes).view(-1, 1)
    kernels = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
    hidden = head.conv.activation(F.linear(patches.flatten(2), kernels, head.conv.bias))
    hidden = hidden.flatten(0, 1)[..., None, None]
    logits = head.objectness_logits(hidden).flatten(1).gather(1, shape)
    deltas = gather_boxes(head.anchor_deltas(hidden).reshape(-1, shapes, 4), shape)
    return logits.view(anchors.shape), deltas.view(*anchors.shape, 4)


def _match(anchors: Boxes, objects: Boxes) -> tuple[Tensor, Tensor]:
    """Each anchor's highest IoU [A] with an object, and whether it is some object's best anchor."""
    if not len(objects):
        overlap = anchors.tensor.new_zeros(len(anchors))
        return overlap, overlap.bool()
    overlaps = pairwise_iou(objects, anchors)
    return overlaps.amax(dim=0), (overlaps == overlaps.amax(dim=1, keepdim=True)).any(dim=0)


def sampled_losses(
    rpn: Any, maps: Sequence[Tensor], anchors: Boxes, objects: list[Boxes], ignored: list[Tensor]
) -> dict[str, Tensor]:
    """detectron2's two losses. Background anchors on the `ignored` boxes count for nothing."""
    device, (_, low, high, _) = anchors.device, rpn.anchor_matcher.thresholds
    matched = [retry_if_cuda_oom(_match)(anchors, own) for own in objects]
    overlap, is_best = (pad_batch(part, device) for part in zip(*matched))
    foreground = is_best | (overlap >= high)
    count = rpn.batch_size_per_image
    chosen, in_sample = sample(
        foreground, ~foreground & (overlap < low), count, rpn.positive_fraction
    )
    boxes, positive = anchors.tensor[chosen], foreground.gather(1, chosen) & in_sample
    is_clear = best_overlap(boxes, pad_batch(ignored, device))[0] <= ANCHOR_IGNORE_IOU
    counted = positive | (in_sample & is_clear)

    truth = F.pad(pad_batch([own.tensor for own in objects], device), (0, 0, 0, 1))
    nearest = gather_boxes(truth, best_overlap(boxes, truth)[1])
    wanted = rpn.box2box_transform.get_deltas(
        boxes.flatten(0, 1), torch.where(positive[..., None], nearest, boxes).flatten(0, 1)
    )
    logits, deltas = _head_at(rpn.rpn_head, maps, chosen)
    entropies = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="none")
    errors = F.smooth_l1_loss(
        deltas, wanted.view_as(deltas), reduction="none", beta=rpn.smooth_l1_beta
    )
    losses = {"loss_rpn_cls": entropies * counted, "loss_rpn_loc": errors * positive[..., None]}
    return {
        name: loss.sum() * (rpn.loss_weight.get(name, 1.0) / (count * len(objects)))
        for name, loss in losses.items()
    }
