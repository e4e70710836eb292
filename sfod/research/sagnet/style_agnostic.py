"""SagNet (Nam et al., CVPR 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from sfod.losses.needs import Need
from sfod.modeling.adapters import DetectorPass
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import backbone_of
from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.step import Step
from sfod.modeling.norms.batch_norm import NORM_LAYERS
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import branch, restrict_gradient, stage
from sfod.research.shared.style import partners, restyle, style_of

_CROP = 8  # positions a side, of an object's pooled maps


@LAYERS.register("sagnet")
class SagNet(Layer):
    """Trains the model under randomised styles, and adversarially against a style branch.

    The style branch learns to predict the class from style alone. The early norm layers learn to
    make its predictions uniform. In a detector, that branch sees the objects' pooled feature maps.

    Standard deviations are mixed, as in the paper; its code mixes variances. The three losses share
    one optimiser step, without separate gradient clipping.
    """

    tasks, stays, needs = ("detection", "classification"), False, (Need.TWO_IMAGES, Need.LABELS)

    def __init__(
        self,
        model: Any,
        batch: Batch,
        num_classes: int,
        after: str = "res3",
        adversarial_weight: float = 0.1,
    ) -> None:
        super().__init__()
        self.batch, self.adversarial_weight = batch, adversarial_weight
        self.style_branch = branch(model, after, num_classes)
        stage(model, after).register_forward_hook(self._randomise)
        self._source_maps: list[Tensor] = []

    def _randomise(self, module: nn.Module, inputs: Any, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if self.batch.domains[0] >= 0:
            self._source_maps = [x]
        style, own = style_of(self.batch, x), torch.rand(len(x), 1, 1, device=x.device)
        return restyle(x, style, torch.lerp(style[partners(len(x), x.device)], style, own))

    def _samples(self, step: Step) -> tuple[Tensor, Tensor]:
        """Maps [n, C, h, w] of images or objects, and their classes [n]."""
        run = step.source
        _, maps = run.maps, self._source_maps.pop().float()
        if not isinstance(run, DetectorPass):
            return maps, run.labels(None, step.labeled)
        truth = [record["instances"].to(maps.device) for record in step.labeled]
        boxes = [run.to_view(objects.gt_boxes.tensor, i) for i, objects in enumerate(truth)]
        crops = roi_align(maps, boxes, _CROP, maps.shape[3] / run.padded.tensor.shape[3], 2, True)
        return crops, torch.cat([objects.gt_classes for objects in truth])

    def forward(self, step: Step) -> dict[str, Tensor]:
        maps, labels = self._samples(step)
        maps, labels = maps[labels >= 0], labels[labels >= 0]
        if len(maps) < 2:
            return dict.fromkeys(("style", "adversarial"), maps.sum() * 0)
        variance, mean = torch.var_mean(maps, dim=(2, 3), correction=0)
        style, other = (
            torch.stack([mean, (variance + 1e-6).sqrt()], 1),
            partners(len(maps), maps.device),
        )
        logits = self.style_branch(
            restyle(maps[other].detach(), style[other].detach(), style)
        ).float()
        norms = [
            m for m in backbone_of(step.learner.student).modules() if isinstance(m, NORM_LAYERS)
        ]
        adversarial = -self.adversarial_weight * logits.log_softmax(dim=1).mean()
        return {
            "style": restrict_gradient(
                F.cross_entropy(logits, labels), self.style_branch.parameters()
            ),
            "adversarial": restrict_gradient(
                adversarial, (p for m in norms for p in m.parameters())
            ),
        }
