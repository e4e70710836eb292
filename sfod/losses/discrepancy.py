"""Distances between the source and target features of one step, in DomainBed's forms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfod.losses.needs import Need
from sfod.losses.rows import EPS, Loss, Rows
from sfod.registry import LOSSES


def _normalized_weights(rows: Rows) -> Tensor:
    return rows.mass / rows.mass.sum().clamp(min=EPS)


def _covariance(rows: Rows) -> Tensor:
    """Unbiased weighted covariance [D, D]; zero for one row."""
    weights, centred = _normalized_weights(rows), rows.vectors - rows.mean(rows.vectors)
    return (centred.T * weights) @ centred / (1 - weights.square().sum()).clamp(min=1e-3)


@LOSSES.register("coral")
class Coral(Loss):
    """Mean squared difference of the feature means, plus that of the covariances."""

    needs = (Need.SOURCE,)

    def forward(self, rows: Rows) -> Tensor:
        source = rows.source_rows
        means = (rows.mean(rows.vectors) - source.mean(source.vectors)).square().mean()
        covariances = (_covariance(rows) - _covariance(source)).square().mean()
        return (means + covariances) * (len(rows) > 0 and len(source) > 0)


@LOSSES.register("mmd")
class MMD(Loss):
    """Squared maximum mean discrepancy under a sum of Gaussian kernels exp(-gamma · distance²).

    The cost is quadratic, so each domain is subsampled evenly to about `max_rows`.
    """

    needs = (Need.SOURCE,)

    def __init__(
        self,
        gammas: Sequence[float] = (0.001, 0.01, 0.1, 1, 10, 100, 1000),
        max_rows: int = 512,
    ) -> None:
        super().__init__()
        self.gammas, self.max_rows = gammas, max_rows

    def forward(self, rows: Rows) -> Tensor:
        target, source = rows.thinned(self.max_rows), rows.source_rows.thinned(self.max_rows)
        points = torch.cat([target.vectors, source.vectors])
        signed = torch.cat([_normalized_weights(target), -_normalized_weights(source)])
        products = points @ points.T
        norms = products.diagonal()
        distances = (norms[:, None] + norms - 2 * products).clamp(min=0)
        kernel = torch.stack([(-gamma * distances).exp() for gamma in self.gammas]).sum(dim=0)
        return signed @ kernel @ signed * (len(target) > 0 and len(source) > 0)
