"""Losses that tell domains apart, or pull them together class by class."""

import math
from dataclasses import replace
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.losses.adversarial import labeled, scale_gradient
from sfod.losses.discrepancy import MMD, Coral
from sfod.losses.distributed import all_sum
from sfod.losses.needs import Need
from sfod.losses.rows import EPS, Loss, Rows
from sfod.registry import LOSSES


def ramp(progress: float) -> float:
    """DANN's schedule, 2 / (1 + exp(-10 · progress)) - 1, which rises from 0 to 1."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


def row_discriminator(inputs: int, outputs: int, hidden: int = 256) -> nn.Module:
    """A two-layer MLP that predicts a row's domain."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


@LOSSES.register("domain_adversarial")
class DomainAdversarial(Loss):
    """DANN (Ganin and Lempitsky, 2015): a domain discriminator behind gradient reversal."""

    needs = (Need.SOURCE,)

    def __init__(self, feature_dim: int, reversal: float = 1.0) -> None:
        super().__init__()
        self.discriminator, self.reversal = row_discriminator(feature_dim, 1), reversal

    def forward(self, rows: Rows) -> Tensor:
        scale = -self.reversal * ramp(rows.progress)
        source, target = (
            side.mean(
                F.softplus(sign * self.discriminator(scale_gradient(side.vectors, scale))[:, 0])
            )
            for sign, side in ((-1, rows.source_rows), (1, rows))
        )
        return (source + target) / 2


@LOSSES.register("centroid_alignment")
class CentroidAlignment(Loss):
    """MSTN (Xie et al., ICML 2018): aligns each class's centroids in the two domains.

    The loss is `ramp` times their mean squared distance. Centroids are moving averages, and a
    target row counts for its predicted class.
    """

    needs = (Need.SOURCE,)
    centroids: Tensor

    def __init__(self, num_classes: int, feature_dim: int, momentum: float = 0.7) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("centroids", torch.zeros(2, num_classes, feature_dim))

    def forward(self, rows: Rows) -> Tensor:
        sides, moved = (labeled(rows.source_rows), (rows, rows.logits.argmax(dim=1))), []
        for old, (side, classes) in zip(self.centroids.clone(), sides):
            members = F.one_hot(classes, len(old)).T * side.mass
            sums, mass = members @ side.vectors, all_sum(members.sum(dim=1, keepdim=True))
            mean = (all_sum(sums) + (sums - sums.detach())) / mass.clamp(min=EPS)
            kept = self.momentum * old.any(dim=1, keepdim=True).to(old)
            moved.append(torch.where(mass > EPS, mean.lerp(old, kept), old))
        self.centroids.copy_(torch.stack(moved).detach())
        known = self.centroids.any(dim=2).all(dim=0)[:, None] * (len(rows) > 0)
        return ramp(rows.progress) * ((moved[0] - moved[1]).square() * known).mean()


def _domains(rows: Rows) -> Tensor:
    if rows.domains is None:
        raise ValueError("This loss needs Rows.domains.")
    return rows.domains


def between_domains(distance: Loss, rows: Rows) -> Tensor:
    """The mean of a source-target distance over the pairs of domains among `rows`."""
    domains = _domains(rows)
    parts = [
        Rows(rows.logits[own], rows.vectors[own], rows.mass[own])
        for own in domains == domains.unique()[:, None]
    ]
    pairs = [distance(replace(first, source=second)) for first, second in combinations(parts, 2)]
    return torch.stack(pairs).mean() if pairs else rows.vectors.sum() * 0


@LOSSES.register("domain_coral")
class DomainCoral(Loss):
    """`coral` between the source domains, as in DomainBed."""

    needs = (Need.DOMAINS, Need.TWO_IMAGES_PER_DOMAIN)

    def forward(self, rows: Rows) -> Tensor:
        return between_domains(Coral(), rows)


@LOSSES.register("domain_mmd")
class DomainMMD(Loss):
    """`mmd` between the source domains, as in DomainBed."""

    needs = (Need.DOMAINS,)

    def forward(self, rows: Rows) -> Tensor:
        return between_domains(MMD(), rows)


@LOSSES.register("conditional_adversarial")
class ConditionalAdversarial(Loss):
    """CIDDG (Li et al., ECCV 2018): a domain discriminator for each class, and a global one.

    Rows are weighted so that every pair of a domain and a class counts equally. Both losses are
    means over those pairs, where the paper sums.
    """

    needs = (Need.DOMAINS,)

    def __init__(
        self, num_classes: int, feature_dim: int, domains: int, reversal: float = 1.0
    ) -> None:
        super().__init__()
        self.reversal = reversal
        self.discriminators = nn.ModuleList(
            row_discriminator(feature_dim, domains) for _ in range(num_classes + 1)
        )

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        (rows, classes), domains = labeled(rows), _domains(rows)
        cell = (domains * len(self.discriminators) + classes).unique(return_inverse=True)[1]
        sizes = rows.mass.new_zeros(len(rows)).index_add(0, cell, rows.mass)[cell]
        rows = replace(rows, weights=rows.mass / sizes.clamp(min=1))
        features = scale_gradient(rows.vectors, -self.reversal * ramp(rows.progress))
        logits = torch.stack([network(features) for network in self.discriminators], dim=1)
        chosen = {"class_wise": logits[torch.arange(len(rows)), classes], "global": logits[:, -1]}
        return {
            name: rows.mean(F.cross_entropy(domain_logits, domains, reduction="none"))
            for name, domain_logits in chosen.items()
        }
