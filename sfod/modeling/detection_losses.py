"""Losses on a detector's boxes, against soft targets."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import box_iou

from sfod.losses.needs import Need
from sfod.modeling.adapters import DetectorPass
from sfod.modeling.boxes import MATCH_IOU, gather_boxes, pad_batch, sample_rois
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LOSSES


def scored_targets(
    boxes: Tensor, labels: Sequence[Instances], classes: int, min_iou: float = MATCH_IOU
) -> tuple[Tensor, Tensor]:
    """What `boxes` [B, n, 4] should predict: probabilities [B, n, K + 1], and a box [B, n, 4].

    Each class gets the best score among its image's `labels` that a box matches, and the background
    the rest. A box that matches none is its own target.
    """
    # A first, empty label is the best match of a box that has no other.
    corners = F.pad(pad_batch([x.pred_boxes.tensor for x in labels], boxes.device), (0, 0, 1, 0))
    scores = F.pad(pad_batch([x.scores for x in labels], boxes.device), (1, 0))
    owners = F.pad(pad_batch([x.pred_classes for x in labels], boxes.device), (1, 0))
    overlap = box_iou(boxes, corners).nan_to_num()
    scores = (overlap >= min_iou) * scores[:, None]
    probs = scores.new_zeros(*boxes.shape[:2], classes)
    probs = probs.scatter_reduce(2, owners[:, None].expand_as(scores), scores, "amax")
    probs /= probs.sum(dim=2, keepdim=True).clamp(min=1)
    best = (scores * overlap).argmax(dim=2)
    wanted = gather_boxes(corners, best).where(best[..., None] > 0, boxes)
    return torch.cat([probs, (1 - probs.sum(dim=2, keepdim=True)).clamp(min=0)], dim=2), wanted


@LOSSES.register("scored_boxes")
class ScoredBoxes(Term):
    """Soft pseudo-labels: cross-entropy and L1 towards `scored_targets`, in every cascade stage.

    The RoIs come from `sample_rois`. Its objects are the pseudo-labels with a score of at least
    `least`, and those of class -1 are ignored. So on true labels this is the detector's own loss.

    No threshold divides the targets into objects and background. A shifted detector is
    underconfident, so each score s is first raised. It is never lowered, since rare classes would
    be the first to vanish:

        s ← max(s, sigmoid(sharpness · (logit(s) - logit(midpoint))))
    """

    needs = (Need.DETECTOR, Need.TEACHER)

    def __init__(
        self,
        num_classes: int,
        least: float = 0.15,
        midpoint: float = 0.32,
        sharpness: float = 1.75,
        foreground: float = 0.5,
    ) -> None:
        super().__init__()
        if not (0 < midpoint < 1 and 0 < foreground < 1):
            raise ValueError("midpoint and foreground must lie between 0 and 1")
        self.centre, self.sharpness = math.log(midpoint / (1 - midpoint)), sharpness
        self.num_classes, self.least, self.foreground = num_classes, least, foreground

    def forward(self, step: Step) -> dict[str, Tensor]:
        run, truths, objects, ignored = step.student, [], [], []
        assert isinstance(run, DetectorPass)
        for i, found in enumerate(step.detections):
            labels = Instances(run.sizes[i], **found.get_fields())
            labels.pred_boxes = Boxes(run.to_view(found.pred_boxes.tensor, i))
            labels.pred_boxes.clip(run.sizes[i])
            labels = labels[labels.pred_boxes.nonempty(1)]
            ignored.append(labels.pred_boxes.tensor[labels.pred_classes < 0])
            labels = labels[labels.pred_classes >= 0]
            objects.append(labels.pred_boxes.tensor[labels.scores >= self.least])
            raised = (self.sharpness * (labels.scores.logit() - self.centre)).sigmoid()
            labels.scores = labels.scores.maximum(raised)
            truths.append(labels)
        rois, device = step.learner.rois, step.learner.device
        boxes, in_sample = sample_rois(
            pad_batch(run.candidates(4 * rois), device),
            pad_batch(objects, device),
            pad_batch(ignored, device),
            rois,
            self.foreground,
        )
        in_sample = in_sample.flatten()
        stages, classification, regression = run.stages(list(boxes)), [], []
        for stage in stages:
            targets = scored_targets(
                torch.stack(stage.boxes), truths, self.num_classes, stage.min_iou
            )
            probs, wanted = (x.flatten(0, 1) for x in targets)
            deltas = stage.box_coder.get_deltas(torch.cat(stage.boxes), wanted)
            errors = (stage.outputs.deltas - deltas[:, None]).abs().sum(dim=2)
            entropies = F.cross_entropy(stage.outputs.logits, probs, reduction="none")
            classification.append((entropies * in_sample).sum())
            regression.append(((errors * probs[:, :-1]).sum(dim=1) * in_sample).sum())
        count = in_sample.sum().clamp(min=1) * len(stages)
        return {
            "cls": torch.stack(classification).sum() / count,
            "box_reg": torch.stack(regression).sum() / count,
        }


@LOSSES.register("soft_boxes")
class SoftBoxes(Term):
    """L1 distance to the teacher's box deltas, each class's weighted by its probability."""

    needs = (Need.DETECTOR, Need.TEACHER)

    def forward(self, step: Step) -> Tensor:
        assert isinstance(step.student, DetectorPass) and isinstance(step.teacher, DetectorPass)
        rows = step.teacher_rows
        difference = (
            step.student.outputs(step.sites).deltas - step.teacher.outputs(step.sites).deltas
        )
        return rows.mean((difference.abs().sum(dim=2) * rows.probs[:, :-1]).sum(dim=1))
