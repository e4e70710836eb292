"""Batch norm with a branch for each domain: what DSBN, DSON, BNE, TransNorm and mDA share."""

from typing import Any

import torch
from torch import Tensor, nn


class DomainNorm(nn.Module):
    """y = Σ_d q_d · (γ_d · (x - μ_d) / σ_d + β_d), where q [N, M] is each image's weight in each
    domain. Every branch starts as a copy of `norm`.

    Args:
        owner: the layer that gives q as `shares`, and may adjust the statistics and the result.
        private: whether each branch has its own γ and β.
    """

    running_mean: Tensor
    running_var: Tensor
    owner: Any
    keeps_own_statistics = True

    def __init__(self, norm: Any, owner: nn.Module, branches: int, private: bool) -> None:
        super().__init__()
        vars(self)["owner"] = owner  # not a submodule
        self.eps = norm.eps
        self.weight, self.bias = (
            nn.Parameter(x.detach().repeat(branches if private else 1, 1))
            for x in (norm.weight, norm.bias)
        )
        for name in ("running_mean", "running_var"):
            self.register_buffer(name, getattr(norm, name).repeat(branches, 1))

    def _statistics(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Each domain's [M, C] for this training batch, from each image's [N, C]."""
        mass = self.owner.shares.sum(dim=0)[:, None]
        parts = (self.owner.shares[..., None] / mass.clamp(min=1e-6)).float()
        means = (parts * mean[:, None]).sum(dim=0)
        variances = (parts * (variance[:, None] + (mean[:, None] - means).square())).sum(dim=0)
        with torch.no_grad():
            self.running_mean.lerp_(means, 0.1 * mass.clamp(max=1))
            self.running_var.lerp_(variances, 0.1 * mass.clamp(max=1))
        live = (mass > 1e-3) & self.owner.live
        return means.where(live, self.running_mean), variances.where(live, self.running_var)

    def forward(self, x: Tensor) -> Tensor:
        owner, domains = self.owner, (self.running_mean, self.running_var)
        own = owner.batch.moments(x) if self.training or owner.reads_images else None
        if self.training and own:
            domains = self._statistics(*own)
        mean, variance, gate = owner.adjust(self, *domains, own)
        scales = self.weight * (variance + self.eps).rsqrt()
        scale, shift = (
            (gate * (owner.shares[..., None] * part).sum(dim=1))[..., None, None].to(x)
            for part in (scales, self.bias - mean * scales)
        )
        return torch.addcmul(shift, x, scale)
