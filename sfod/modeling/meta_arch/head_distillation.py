"""Keeping mask and keypoint heads right while the backbone under them is adapted."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes
from torch import Tensor, nn

from sfod.modeling.adapters import RCNNPass
from sfod.modeling.meta_arch.step import Step

_BOXES_PER_IMAGE = 8


class HeadDistillation(nn.Module):
    """The KL divergence of the student's masks and keypoint heat maps from those of `start`, a
    frozen copy of the model before training, on that copy's best detections weighted by score."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.start: Any = copy.deepcopy(student).requires_grad_(False).eval()

    def forward(self, step: Step) -> dict[str, Tensor]:
        student = step.student
        start = step.learner.run(self.start.eval(), step.unlabeled or step.labeled)
        assert isinstance(student, RCNNPass) and isinstance(start, RCNNPass)
        with torch.no_grad():
            found = []
            for i, detections in enumerate(start.detections()):
                boxes = student.to_view(detections.pred_boxes.tensor, i)
                centres = (boxes[:, :2] + boxes[:, 2:]) / 2
                size = centres.new_tensor(student.sizes[i][::-1])
                visible = ((centres >= 0) & (centres <= size)).all(dim=1)
                found.append(detections[visible][:_BOXES_PER_IMAGE])
            scores = torch.cat([x.scores for x in found])
            classes = torch.cat([x.pred_classes for x in found])
            targets = start.dense_logits([x.pred_boxes for x in found])
        viewed = [Boxes(student.to_view(x.pred_boxes.tensor, i)) for i, x in enumerate(found)]
        losses = {}
        for name, logits in student.dense_logits(viewed).items():
            own, wanted = (_log_probs(name, x, classes) for x in (logits, targets[name]))
            divergence = F.kl_div(own, wanted, reduction="none", log_target=True).sum(dim=2)
            total = (divergence.mean(dim=1) * scores).sum()
            losses[f"loss_{name}_distillation"] = total / scores.sum().clamp(min=1)
        return losses


def _log_probs(head: str, logits: Tensor, classes: Tensor) -> Tensor:
    """[R, K, S, S] as distributions: [R, S², 2] over inside and outside for the mask of each box's
    class, or [R, K, S²] over the positions for each keypoint."""
    if head == "keypoint":
        return logits.flatten(2).log_softmax(dim=2)
    rows = torch.arange(len(logits), device=logits.device)
    masks = logits[rows, classes.clamp(max=logits.shape[1] - 1)].flatten(1)
    return F.logsigmoid(torch.stack([masks, -masks], dim=2))
