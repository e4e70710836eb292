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
from sfod.modeling.adapters.detector import DetectorPass
from sfod.modeling.adapters.interface import Pass
from sfod.modeling.boxes import MATCH_IOU

_MODEL_VOTE = 0.2


def matches(first: Instances, second: Instances) -> Tensor:
    """[n, m]: which detections are of the same class in the same place."""
    near = pairwise_iou(first.pred_boxes, second.pred_boxes) >= MATCH_IOU
    return near & (first.pred_classes[:, None] == second.pred_classes)


def fuse(opinions: Sequence[Instances], weights: Tensor | None = None) -> Instances:
    """V sets of detections on one image as one, by weighted boxes fusion.

    A box's vote is its score times its set's weight. Matching boxes are averaged by their votes,
    and the result's score is the sum of each set's best vote, so a set that misses it adds zero.

    Args:
        weights: [V], or [K, V] for each class, which sum to 1 over the sets. Equal by default.
    """
    joined = Instances.cat(list(opinions))
    boxes, classes = joined.pred_boxes.tensor, joined.pred_classes
    if not len(joined):
        return joined
    sizes = [len(opinion) for opinion in opinions]
    sets = torch.arange(len(opinions)).repeat_interleave(torch.tensor(sizes)).to(classes)
    weights = torch.ones(len(opinions)) / len(opinions) if weights is None else weights
    weights = weights.to(joined.scores)
    scores = joined.scores * (weights[sets] if weights.dim() == 1 else weights[classes, sets])
    kept = batched_nms(boxes, scores, classes, MATCH_IOU)
    members = matches(joined[kept], joined)
    votes = (members & (members.cumsum(dim=0) == 1)) * scores  # each box votes once
    best = [F.pad(part, (0, 1)).amax(dim=1) for part in votes.split(sizes, dim=1)]
    fused = Instances(
        joined.image_size,
        pred_boxes=Boxes((F.normalize(votes, p=1, dim=1)[..., None] * boxes).sum(dim=1)),
        scores=torch.stack(best, dim=1).sum(dim=1),
        pred_classes=classes[kept],
    )
    fused = fused[fused.scores > 0]
    return fused[fused.scores.argsort(descending=True, stable=True)]


def with_vote(teachers: Instances, found: Instances) -> Instances:
    """The `teachers`' boxes, with a fifth of the vote given to a model that is judged by them."""
    boxes = Instances(
        teachers.image_size,
        pred_boxes=found.pred_boxes,
        scores=found.scores,
        pred_classes=found.pred_classes,
    )
    return fuse([teachers, boxes], torch.tensor([1 - _MODEL_VOTE, _MODEL_VOTE]))


def detect(run: Pass, scale: float = 1.0, mirror: bool = False) -> list[Instances]:
    """The model's detections on a view of a pass's images, in those images' pixels, on the CPU."""
    images = [
        resize(x, (max(round(h * scale), 1), max(round(w * scale), 1)))
        for x, (h, w) in zip(run.images, run.sizes)
    ]
    view = type(run)(run.model, [x.flip(2) if mirror else x for x in images], run.windows)
    assert isinstance(view, DetectorPass)
    flips = [-1] if mirror else []
    return [fit_to(x.to("cpu"), size, flips) for x, size in zip(view.detections(), run.sizes)]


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
