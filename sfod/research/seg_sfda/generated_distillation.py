"""Keeping source knowledge through generated images: SFDA for segmentation (Liu et al., 2021)."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.losses import statistics_distance
from sfod.modeling.adapters import Pass
from sfod.modeling.meta_arch.step import Step, Term
from sfod.modeling.norms import NO_STATISTICS, backbone_layers, observing
from sfod.registry import LOSSES
from sfod.research.shared.surgery import only_for

_NOISE = 256
_POOLED = 8  # positions a side at which attention is taken


def dual_attention(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of maps [B, C, h, w] with N positions: log-attention among the positions [B, N, N] and
    among the channels [B, C, C], and the features [B, N, 2C] that attend by each."""
    rows = maps.flatten(2).mT
    spatial, channel = (rows @ rows.mT).log_softmax(dim=2), (rows.mT @ rows).log_softmax(dim=2)
    return spatial, channel, torch.cat([spatial.exp() @ rows, rows @ channel.exp().mT], dim=2)


def _attention(run: Pass) -> tuple[Tensor, ...]:
    coarsest = min(run.maps.values(), key=lambda x: x.shape[2:].numel()).float()
    with torch.autocast(coarsest.device.type, enabled=False):
        return dual_attention(F.normalize(F.adaptive_avg_pool2d(coarsest, _POOLED), dim=1))


@LOSSES.register("generated_distillation")
class GeneratedDistillation(Term):
    """A generator makes images with the source's norm statistics and the target's attention, on
    which the model and its frozen start differ. The model learns to agree with its start on them.

    Both step at once. Predictions are compared as probabilities, attention is taken on features
    of unit length, and the statistics' distance is a mean over channels.
    """

    needs = ("dense", "colour")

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
        apart = self.alpha * rows.mean((rows.probs - start.rows(sites).probs).abs().mean(dim=1))
        apart = apart + self.beta * (_attention(student)[2] - attended).abs().mean()
        unlike = sum(
            (own.exp() * (own - target.detach())).sum(dim=2).mean()
            for own, target in zip(source, _attention(real))
        )
        generating = torch.stack(distances).sum() - apart + self.tau * unlike
        return {
            "generator": only_for(generating, self.generator.parameters()),
            "model": only_for(apart, learner.student.parameters()),
        }
