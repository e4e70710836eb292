"""Semantic segmentation: one row a pixel of the head's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from sfod.data.classes import VOID
from sfod.data.loader import Input
from sfod.losses import Rows
from sfod.modeling.adapters.interface import Pass
from sfod.registry import ADAPTERS


@dataclass
class Grid:
    """`size` evenly spaced points over each window [B, 4]. Padding lies outside them."""

    windows: Tensor
    size: tuple[int, int]


def _sample(maps: Tensor, boxes: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    """`maps` [B, C, H, W] at the centres of a grid over `boxes` [B, 4], as [B, C, *size]."""
    corners = 2 * boxes / boxes.new_tensor([maps.shape[3], maps.shape[2]] * 2) - 1
    ys, xs = ((torch.arange(n, device=maps.device) + 0.5) / n for n in size)
    fractions = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)
    points = torch.lerp(corners[:, None, None, :2], corners[:, None, None, 2:], fractions)
    return F.grid_sample(maps.float(), points, mode, "border", align_corners=False)


def _masks(
    masks: Sequence[Tensor], windows: Tensor, sizes: Sequence[tuple[int, int]]
) -> list[Tensor]:
    """Each mask's window at a size."""
    return [
        _sample(mask[None, None], window[None].to(mask.device), size, "nearest")[0, 0].long()
        for mask, window, size in zip(masks, windows, sizes)
    ]


@ADAPTERS.register("SemanticSegmentor")
class SegmenterPass(Pass):
    task = "segmentation"
    label_key = "sem_seg"

    @staticmethod
    def num_classes(cfg: CfgNode) -> int:
        return cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES

    @staticmethod
    def feature_dim(model: Any) -> int:
        return model.sem_seg_head.predictor.in_channels

    @cached_property
    def _head(self) -> tuple[Tensor, Tensor]:
        return self.through(self.model.sem_seg_head)

    def through(self, head: Any) -> tuple[Tensor, Tensor]:
        """A head's logits [B, K, h, w] and the features [B, D, h, w] that they come from."""
        seen = []
        with head.predictor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return head.layers(self.maps).float(), seen[0]

    def sites(self, windows: Tensor, count: int) -> Grid:
        stride = self.model.sem_seg_head.common_stride
        height, width = (max(max(sides) // stride, 1) for sides in zip(*self.sizes))
        return Grid(windows, (height, width))

    def rows(self, sites: Grid) -> Rows:
        windows = sites.windows.to(self.images[0].device)
        boxes = torch.stack([self.to_view(window, i) for i, window in enumerate(windows)])
        boxes = boxes / self.model.sem_seg_head.common_stride
        logits, features = (
            _sample(maps, boxes, sites.size).permute(0, 2, 3, 1).flatten(0, 2)
            for maps in self._head
        )
        pixels = sites.size[0] * sites.size[1]
        groups = torch.arange(len(boxes), device=boxes.device).repeat_interleave(pixels)
        return Rows(logits, features, groups=groups, grid=(len(boxes), *sites.size))

    def labels(self, sites: Grid, inputs: Sequence[Input]) -> Tensor:
        masks = _masks([r["sem_seg"] for r in inputs], sites.windows, [sites.size] * len(inputs))
        labels = torch.stack(masks).flatten().to(self.images[0].device)
        return labels.masked_fill(labels == VOID, -1)

    def supervised(self, targets: Sequence[Tensor]) -> dict[str, Tensor]:
        return self.model.sem_seg_head.losses(self._head[0], self.padded_labels(targets))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Of logits [n, K, h, w] against `padded_labels` at that size; zero without a label."""
        stride, void = self.model.sem_seg_head.common_stride, self.model.sem_seg_head.ignore_value
        labels = labels[:, stride // 2 :: stride, stride // 2 :: stride]
        total = F.cross_entropy(logits.float(), labels, ignore_index=void, reduction="sum")
        return total / (labels != void).sum().clamp(min=1)

    def padded_labels(self, targets: Sequence[Tensor]) -> Tensor:
        """[B, H, W], the masks as this pass's padded batch shows them."""
        head = self.model.sem_seg_head
        labels = torch.full_like(self.padded.tensor[:, 0], head.ignore_value, dtype=torch.long)
        for padded, mask in zip(labels, _masks(targets, self.windows, self.sizes)):
            mask = mask.masked_fill(mask == VOID, head.ignore_value)
            padded[: mask.shape[0], : mask.shape[1]] = mask
        return labels
