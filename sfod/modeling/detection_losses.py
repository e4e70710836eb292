"""Losses on a detector's boxes, against soft targets."""

import math

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import box_iou

from sfod.losses.needs import Need
from sfod.modeling.adapters import DetectorPass
from sfod.modeling.adapters.detector import MATCH_IOU, best_overlap
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LOSSES


def scored_targets(
    boxes: Tensor, labels: Instances, classes: int, min_iou: float = MATCH_IOU
) -> tuple[Tensor, Tensor]:
    """What `boxes` [n, 4] should predict: probabilities [n, K + 1], and a box [n, 4].

    Each class gets the best score among its `labels` that a box matches, and the background
    the rest. A box that matches none is its own target.
    """
    overlap = F.pad(box_iou(boxes, labels.pred_boxes.tensor).nan_to_num(), (1, 0))
    scores = (overlap >= min_iou) * F.pad(labels.scores, (1, 0))
    owners = F.pad(labels.pred_classes, (1, 0)).expand_as(scores)
    probs = scores.new_zeros(len(boxes), classes).scatter_reduce(1, owners, scores, "amax")
    probs /= probs.sum(dim=1, keepdim=True).clamp(min=1)
    best = (scores * overlap).argmax(dim=1)
    wanted = F.pad(labels.pred_boxes.tensor, (0, 0, 1, 0))[best].where(best[:, None] > 0, boxes)
    return torch.cat([probs, (1 - probs.sum(dim=1, keepdim=True)).clamp(min=0)], dim=1), wanted


def sample_rois(
    proposals: Tensor, objects: Tensor, ignored: Tensor, count: int, foreground: float
) -> tuple[Tensor, Tensor]:
    """At most `count` of the `objects` and `proposals`, all [n, 4], as detectron2 samples RoIs.

    At most the fraction `foreground` of them lie on objects. The rest are random background, which
    leaves out the `ignored` regions.

    Returns:
        Boxes [m, 4], and which of them [m] are the sample. m depends on no tensor's values, so a
        GPU is not waited for.
    """
    boxes = torch.cat([objects, proposals])
    on_object = best_overlap(boxes, objects)[0] >= MATCH_IOU
    background = ~on_object & (best_overlap(boxes, ignored)[0] < MATCH_IOU)
    # Sampling is a top-k of random keys from 1 to 2. The chosen objects come first, with 3.
    keys = 1 + torch.rand(len(boxes), device=boxes.device)
    drawn = (keys * on_object).topk(min(int(count * foreground), len(boxes))).indices
    chosen = on_object & torch.zeros_like(on_object).index_fill(0, drawn, True)
    priority, kept = (3 * chosen + keys * background).topk(min(count, len(boxes)))
    return boxes[kept], priority > 0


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
        run, samples, truths = step.student, [], []
        assert isinstance(run, DetectorPass)
        rois, device = step.learner.rois, step.learner.device
        for i, (found, proposed) in enumerate(zip(step.detections, run.candidates(4 * rois))):
            labels = Instances(run.sizes[i], **found.get_fields())
            labels.pred_boxes = Boxes(run.to_view(found.pred_boxes.tensor, i))
            labels.pred_boxes.clip(run.sizes[i])
            labels = labels[labels.pred_boxes.nonempty(1)]
            ignored = labels.pred_boxes.tensor[labels.pred_classes < 0].to(device)
            labels = labels[labels.pred_classes >= 0]
            objects = labels.pred_boxes.tensor[labels.scores >= self.least].to(device)
            samples.append(sample_rois(proposed, objects, ignored, rois, self.foreground))
            raised = (self.sharpness * (labels.scores.logit() - self.centre)).sigmoid()
            labels.scores = labels.scores.maximum(raised)
            truths.append(labels.to(device))
        boxes, in_sample = [own for own, _ in samples], torch.cat([mask for _, mask in samples])
        stages, classification, regression = run.stages(boxes), [], []
        for stage in stages:
            targets = (
                scored_targets(own, labels, self.num_classes, stage.min_iou)
                for own, labels in zip(stage.boxes, truths)
            )
            probs, wanted = (torch.cat(part) for part in zip(*targets))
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
