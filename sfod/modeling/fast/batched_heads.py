"""The parts of an R-CNN that detectron2 runs image by image or level by level, for a whole batch.

On a GPU their time is the host's, which launches each kernel and waits for each size.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from detectron2.layers import batched_nms
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor

from sfod.modeling.boxes import apply_by_level, gather_boxes, is_nonempty, pad_batch


def _repeated_indices(counts: Sequence[int], device: torch.device) -> Tensor:
    """0 as many times as the first count, then 1 as many times as the second, and so on."""
    return torch.repeat_interleave(torch.tensor(counts)).to(device, non_blocking=True)


def _clip(boxes: Tensor, sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Boxes [B, n, 4], cut to their images' heights and widths."""
    limits = torch.tensor([[width, height] * 2 for height, width in sizes], dtype=boxes.dtype)
    return boxes.clamp(min=0).minimum(limits.to(boxes.device, non_blocking=True)[:, None])


def _suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, counts: list[int], iou: float, most: int | None
) -> tuple[Tensor, list[int]]:
    """Non-maximum suppression within each image and group, of N rows that `counts` divides among
    the images. Returns the rows that remain, best first in each image, and their counts."""
    kept, start = [], 0
    for parts in zip(boxes.split(counts), scores.split(counts), groups.split(counts)):
        kept.append(start + batched_nms(*parts, iou)[:most])
        start += len(parts[0])
    return torch.cat(kept), [len(rows) for rows in kept]


class CachedAnchors(DefaultAnchorGenerator):
    """Keeps the anchors of the last maps, since the next ones mostly have the same size."""

    _last: tuple[Any, list[Boxes]] = (None, [])

    def forward(self, features: list[Tensor]) -> list[Boxes]:
        grids = [(x.shape[-2:], x.device) for x in features]
        if grids != self._last[0]:
            self._last = grids, super().forward(features)
        return self._last[1]


class BatchedRPN(RPN):
    """Decodes only each level's best anchors, all at once. It drops what is not finite."""

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        best_scores, best_anchors, start = [], [], 0
        for logits in pred_objectness_logits:
            best = logits.topk(min(self.pre_nms_topk[self.training], logits.shape[1]))
            best_scores.append(best.values)
            best_anchors.append(start + best.indices)
            start += logits.shape[1]
        scores, chosen = torch.cat(best_scores, dim=1), torch.cat(best_anchors, dim=1)
        levels = _repeated_indices([x.shape[1] for x in best_scores], scores.device)
        deltas = gather_boxes(torch.cat(pred_anchor_deltas, dim=1), chosen)
        boxes = self.box2box_transform.apply_deltas(
            deltas.flatten(0, 1), Boxes.cat(anchors).tensor[chosen.flatten()]
        )
        boxes = _clip(boxes.view_as(deltas), image_sizes)

        valid = is_nonempty(boxes, self.min_box_size) & scores.isfinite()
        images, places = valid.nonzero(as_tuple=True)
        boxes, scores, counts = boxes[images, places], scores[images, places], valid.sum(dim=1)
        most = self.post_nms_topk[self.training]
        kept, sizes = _suppress(
            boxes, scores, levels[places], counts.tolist(), self.nms_thresh, most
        )
        return [
            Instances(size, proposal_boxes=Boxes(own), objectness_logits=logits)
            for size, own, logits in zip(
                image_sizes, boxes[kept].split(sizes), scores[kept].split(sizes)
            )
        ]


class BatchedPooler(ROIPooler):
    """Divides the boxes among the levels with one wait."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        if len(self.level_poolers) == 1 or not box_lists:
            return super().forward(x, box_lists)
        boxes = Boxes.cat(box_lists)
        images = _repeated_indices([len(own) for own in box_lists], boxes.device)
        levels = assign_boxes_to_levels(
            [boxes], self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        poolers = [partial(pool, maps) for pool, maps in zip(self.level_poolers, x, strict=True)]
        return apply_by_level(poolers, torch.cat([images[:, None], boxes.tensor], dim=1), levels)


class BatchedOutputLayers(FastRCNNOutputLayers):
    """Clips and thresholds all images' boxes together."""

    def inference(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        """Each image's detections, and the index of the proposal that each comes from."""
        device, image_sizes = predictions[0].device, [x.image_size for x in proposals]
        probs = pad_batch(self.predict_probs(predictions, proposals), device)
        probs = probs[..., : self.num_classes]  # without the background
        boxes = pad_batch(self.predict_boxes(predictions, proposals), device)
        passes = (probs > self.test_score_thresh) & boxes.isfinite().all(dim=2, keepdim=True)
        images, rois, classes = passes.nonzero(as_tuple=True)
        # [B, R, K, 4], whether the classes share a box or not.
        boxes = boxes.unflatten(2, (-1, 4))
        boxes = _clip(boxes.flatten(1, 2), image_sizes).view_as(boxes).expand(*probs.shape, 4)
        boxes, scores = boxes[images, rois, classes], probs[images, rois, classes]

        most = self.test_topk_per_image if self.test_topk_per_image >= 0 else None
        counts = passes.sum(dim=(1, 2)).tolist()
        kept, sizes = _suppress(boxes, scores, classes, counts, self.test_nms_thresh, most)
        # Each image gets tensors of its own, since detectron2 goes on to scale its boxes in place.
        found = [
            Instances(
                size, pred_boxes=Boxes(boxes[own]), scores=scores[own], pred_classes=classes[own]
            )
            for size, own in zip(image_sizes, kept.split(sizes))
        ]
        return found, list(rois[kept].split(sizes))
