"""Keeping source knowledge through generated images: SFDA for segmentation (Liu et al., 2021)."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.losses import statistics_distance
from sfod.losses.needs import Need
from sfod.modeling.adapters import Pass
from sfod.modeling.meta_arch.step import Step, Term
from sfod.modeling.norms.batch_norm import NO_STATISTICS, backbone_layers, observing
from sfod.registry import LOSSES
from sfod.research.shared.model_parts import restrict_gradient

_NOISE = 256
_POOLED = 8  # the height and width of the map that attention is computed on


def dual_attention(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Spatial and channel self-attention on maps [B, C, h, w], with N = h · w.

    Returns the spatial log-attention [B, N, N], the channel log-attention [B, C, C], and the two
    attended features side by side [B, N, 2C].
    """
    rows = maps.flatten(2).mT
    spatial, channel = (rows @ rows.mT).log_softmax(dim=2), (rows.mT @ rows).log_softmax(dim=2)
    return spatial, channel, torch.cat([spatial.exp() @ rows, rows @ channel.exp().mT], dim=2)


def _attention(run: Pass) -> tuple[Tensor, ...]:
    coarsest = min(run.maps.values(), key=lambda x: x.shape[2:].numel()).float()
    with torch.autocast(coarsest.device.type, enabled=False):
        return dual_attention(F.normalize(F.adaptive_avg_pool2d(coarsest, _POOLED), dim=1))


@LOSSES.register("generated_distillation")
class GeneratedDistillation(Term):
    """Knowledge distillation from the frozen source model, on generated images.

    The generator learns to make images that match the source's batch-norm statistics and the
    target's attention maps, and on which the two models disagree. The adapted model learns to agree
    with the source model on them.

    Unlike in the paper, both are updated in one step, predictions are compared as probabilities,
    attention is computed on L2-normalised features, and the statistics' distance is a mean over
    channels.
    """

    needs = (Need.DENSE_PREDICTOR, Need.COLOR)

    def __init__(
        self,
        student: nn.Module,
        size: int = 96,
        alpha: float = 1.0,
        beta: float = 0.5,
        tau: float = 0.5,
    ) -> None:
        super().__init__()
        if not backbone_layers(student):
            raise SfodError(f"generated_distillation cannot work: {NO_STATISTICS}")
        self.alpha, self.beta, self.tau = alpha, beta, tau
        self.start: Any = copy.deepcopy(student).requires_grad_(False)
        side = max(size // 16, 2)
        self.generator = nn.Sequential(
            nn.Linear(_NOISE, 64 * side**2), nn.Unflatten(1, (64, side, side))
        )
        for inputs, outputs in ((64, 64), (64, 32), (32, 16), (16, 3)):
            up = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)
            self.generator.extend([nn.GroupNorm(8, inputs), nn.ReLU(), up])

    def forward(self, step: Step) -> dict[str, Tensor]:
        real, learner = step.student, step.learner
        noise = torch.randn(len(real.images), _NOISE, device=learner.device)
        images = list(255 * self.generator(noise).float().sigmoid())
        start, student = (learner.adapter(m, images) for m in (self.start.eval(), learner.student))
        distances = []

        def record(layer: Any, features: Tensor) -> None:
            distance = statistics_distance(features, layer.running_mean, layer.running_var)
            distances.append(distance / features.shape[1])

        with observing(backbone_layers(self.start), None, record):
            *source, attended = _attention(start)
        sites = start.sites(start.windows, learner.rois)
        rows = student.rows(sites)
        disagreement = self.alpha * rows.mean(
            (rows.probs - start.rows(sites).probs).abs().mean(dim=1)
        )
        disagreement = disagreement + self.beta * (_attention(student)[2] - attended).abs().mean()
        attention_gap = sum(
            (own.exp() * (own - target.detach())).sum(dim=2).mean()
            for own, target in zip(source, _attention(real))
        )
        generating = torch.stack(distances).sum() - disagreement + self.tau * attention_gap
        return {
            "generator": restrict_gradient(generating, self.generator.parameters()),
            "model": restrict_gradient(disagreement, learner.student.parameters()),
        }
