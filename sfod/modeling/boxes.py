"""Operations on the boxes of a whole batch, in few kernels and with few waits for a GPU.

A batch's boxes [B, n, 4] are padded with empty boxes, which overlap nothing.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_iou

MATCH_IOU = 0.5


def pad_batch(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each image's rows [n, ...] as one tensor [B, largest n, ...], padded with zeros."""
    return pad_sequence(list(parts), batch_first=True).to(device, non_blocking=True)


def best_overlap(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """The highest IoU of `boxes` [..., n, 4] with `others` [..., m, 4], and which box that is.

    Both are [..., n], and 0 where there are no others.
    """
    overlap, index = F.pad(box_iou(boxes, others).nan_to_num(), (0, 1)).max(dim=-1)
    return overlap, index


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Of `boxes` [..., n, 4], those at `indices` [..., m]."""
    return boxes.gather(-2, indices[..., None].expand(*indices.shape, 4))


def is_nonempty(boxes: Tensor, min_side: float = 0.0) -> Tensor:
    """Which of `boxes` [..., 4] have both sides longer than `min_side`."""
    return (boxes[..., 2:] - boxes[..., :2] > min_side).all(dim=-1)


def sample(
    foreground: Tensor, background: Tensor, count: int, fraction: float
) -> tuple[Tensor, Tensor]:
    """At most `count` random places from two masks [..., n], as detectron2 samples its RoIs.

    At most the `fraction` of `count` is foreground, and the rest is background.

    Returns:
        Indices [..., min(count, n)], and which of them are the sample. The others fill it up.
    """
    # Sampling is a top-k of random keys from 1 to 2. The chosen foreground comes first, with 3.
    keys, places = 1 + torch.rand(foreground.shape, device=foreground.device), foreground.shape[-1]
    drawn = (keys * foreground).topk(min(int(count * fraction), places)).indices
    chosen = foreground & torch.zeros_like(foreground).scatter(-1, drawn, True)
    priority, indices = (3 * chosen + keys * background).topk(min(count, places))
    return indices, priority > 0


def sample_rois(
    proposals: Tensor, objects: Tensor, ignored: Tensor, count: int, foreground: float
) -> tuple[Tensor, Tensor]:
    """A `sample` of the `objects` and `proposals`, all [..., n, 4].

    Its foreground lies on objects, and its background leaves out the `ignored` regions.

    Returns:
        Boxes [..., m, 4], and which of them [..., m] are the sample. The others are one pixel.
    """
    boxes = torch.cat([objects, proposals], dim=-2)
    on_object = best_overlap(boxes, objects)[0] >= MATCH_IOU
    background = ~on_object & is_nonempty(boxes) & (best_overlap(boxes, ignored)[0] < MATCH_IOU)
    indices, in_sample = sample(on_object, background, count, foreground)
    pixel = torch.tensor([0.0, 0.0, 1.0, 1.0]).to(boxes.device, non_blocking=True)
    return torch.where(in_sample[..., None], gather_boxes(boxes, indices), pixel), in_sample


def apply_by_level(
    functions: Sequence[Callable[[Tensor], Tensor]], rows: Tensor, levels: Tensor
) -> Tensor:
    """`functions[level](row)` for `rows` [R, ...] and their pyramid `levels` [R], in that order.

    A level beyond the functions counts as the nearest one.
    """
    levels = levels.cpu().clamp(0, len(functions) - 1)
    order = levels.argsort(stable=True)
    order, inverse = torch.stack([order, order.argsort()]).to(rows.device, non_blocking=True)
    parts = rows.index_select(0, order).split(levels.bincount(minlength=len(functions)).tolist())
    results = [function(part) for function, part in zip(functions, parts)]
    return torch.cat(results).index_select(0, inverse)
