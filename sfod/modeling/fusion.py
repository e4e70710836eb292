"""One answer from several: of a detector on several views, or of a model's branches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch import Tensor
from torchvision.ops import batched_nms

from sfod.data.images import resize
from sfod.data.loader import fit_to
from sfod.modeling.adapters.detector import MATCH_IOU, DetectorPass
from sfod.modeling.adapters.interface import Pass


def matches(first: Instances, second: Instances) -> Tensor:
    """[n, m]: which detections are of the same class in the same place."""
    near = pairwise_iou(first.pred_boxes, second.pred_boxes) >= MATCH_IOU
    return near & (first.pred_classes[:, None] == second.pred_classes)


def fuse(opinions: Sequence[Instances], weights: Tensor | None = None) -> Instances:
    """Several sets of detections on one image as one. Matching boxes are averaged by score, and
    so are their scores by `weights` [V], where a set that misses the object gives it zero."""
    joined = Instances.cat(list(opinions))
    boxes, scores = joined.pred_boxes.tensor, joined.scores
    if not len(scores):
        return joined
    weights = (torch.ones(len(opinions)) / len(opinions) if weights is None else weights).to(scores)
    kept = batched_nms(boxes, scores, joined.pred_classes, MATCH_IOU)
    members = matches(joined[kept], joined)
    votes = (members & (members.cumsum(dim=0) == 1)) * scores  # each box votes once
    parts = votes.split([len(opinion) for opinion in opinions], dim=1)
    best = torch.stack([F.pad(part, (0, 1)).amax(dim=1) for part in parts], dim=1)
    fused = Instances(
        joined.image_size,
        pred_boxes=Boxes((F.normalize(votes, p=1, dim=1)[..., None] * boxes).sum(dim=1)),
        scores=(best * weights).sum(dim=1),
        pred_classes=joined.pred_classes[kept],
    )
    return fused[
        fused.scores.argsort(descending=True, stable=True)[: int((fused.scores > 0).sum())]
    ]


def detect(run: Pass, scale: float = 1.0, mirror: bool = False) -> list[Instances]:
    """The model's detections on a view of a pass's images, in the pixels of those images."""
    images = [
        resize(x, (max(round(h * scale), 1), max(round(w * scale), 1)))
        for x, (h, w) in zip(run.images, run.sizes)
    ]
    view = type(run)(run.model, [x.flip(2) if mirror else x for x in images], run.windows)
    assert isinstance(view, DetectorPass)
    flips = [-1] if mirror else []
    return [fit_to(found, size, flips) for found, size in zip(view.detections(), run.sizes)]


def pack(detections: Mapping[int, Instances]) -> dict[int, Any]:
    """Detections by image, as tensors and plain values that a resume file can hold."""
    return {
        index: (found.image_size, found.pred_boxes.tensor, found.scores, found.pred_classes)
        for index, found in detections.items()
    }


def unpack(packed: Mapping[int, Any]) -> dict[int, Instances]:
    """The inverse of `pack`."""
    return {
        index: Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        for index, (size, boxes, scores, classes) in packed.items()
    }


def merge_outputs(outputs: Sequence[Mapping[str, Any]], weights: Tensor) -> dict[str, Any]:
    """One image's outputs under several branches, merged by `weights` [V] that sum to 1."""
    if "instances" in outputs[0]:
        return {"instances": fuse([output["instances"] for output in outputs], weights)}
    key = "logits" if "logits" in outputs[0] else "sem_seg"
    stacked = torch.stack([output[key] for output in outputs])
    return {key: torch.tensordot(weights.to(stacked), stacked, 1)}
