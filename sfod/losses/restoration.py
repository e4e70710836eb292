"""Losses that pull target activations back to statistics stored on the source."""

import torch
from torch import Tensor

from sfod.losses.distributed import all_cat, all_sum
from sfod.losses.rows import EPS, Loss, RowBatches, Rows, precise
from sfod.registry import LOSSES

BINS = 8  # between the source's minimum and maximum; one more on each side takes the overflow


def statistics_distance(features: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Squared distance of the mean and variance of `features` [N, C] from stored ones [C]."""
    features = precise(features)
    if len(features) == 0:
        return features.sum()
    own_variance, own_mean = torch.var_mean(features, dim=0, correction=0)
    return (own_mean - mean).square().sum() + (own_variance - variance).square().sum()


def soft_bins(values: Tensor, temperature: float) -> Tensor:
    """Differentiable membership [..., BINS + 2] of values scaled so the source spans 0 to 1."""
    slopes = torch.arange(1, BINS + 3, dtype=values.dtype, device=values.device)
    offsets = (slopes - 1) * (slopes - 2) / (2 * BINS)  # sums of the cut points below each bin
    return ((values[..., None] * slopes - offsets) / temperature).softmax(dim=-1)


@LOSSES.register("feature_restoration")
class FeatureRestoration(Loss):
    """BUFR (Eastwood et al., ICLR 2022).

    The symmetric KL between each unit's soft histogram and its source histogram, averaged over
    the features and over the logits. `fit` records the source's; source training stores them in
    its checkpoint. Large batches are subsampled evenly to about `max_rows`.
    """

    low: Tensor
    span: Tensor
    histograms: Tensor

    def __init__(
        self, num_classes: int, feature_dim: int, temperature: float = 0.01, max_rows: int = 2048
    ) -> None:
        super().__init__()
        self.feature_dim, self.temperature, self.max_rows = feature_dim, temperature, max_rows
        units = feature_dim + num_classes
        self.register_buffer("low", torch.zeros(units))
        self.register_buffer("span", torch.ones(units))
        self.register_buffer("histograms", torch.zeros(units, BINS + 2))

    def _units(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Activations [n, D + K] and weights [n] of the rows kept."""
        rows = rows.thinned(self.max_rows)
        return torch.cat([rows.vectors, precise(rows.logits)], dim=1), rows.mass

    def _counts(self, rows: Rows) -> Tensor:
        units, mass = self._units(rows)
        bins = soft_bins((units - self.low) / self.span, self.temperature)
        return (bins * mass[:, None, None]).sum(dim=0)

    @torch.no_grad()
    def fit(self, batches: RowBatches) -> None:
        """Record the source's ranges in one pass and its histograms in a second."""
        ends = [torch.stack(self._units(rows)[0].aminmax(dim=0)) for rows in batches() if len(rows)]
        extremes = all_cat(torch.cat([self.low.new_zeros(0, len(self.low)), *ends]))
        if len(extremes) == 0:
            return
        low, high = extremes.aminmax(dim=0)
        self.low.copy_(low)
        self.span.copy_(torch.where(high > low, high - low, 1))
        counts = all_sum(torch.stack([self._counts(rows) for rows in batches()]).sum(dim=0))
        self.histograms.copy_(counts / counts.sum(dim=1, keepdim=True).clamp(min=EPS))

    def forward(self, rows: Rows) -> Tensor:
        if not self.histograms.any():
            raise ValueError("feature_restoration has no source histograms: call fit() first.")
        counts = self._counts(rows)
        own = counts / counts.sum(dim=1, keepdim=True).clamp(min=EPS)
        log_ratio = (own + EPS).log() - (self.histograms + EPS).log()
        divergence = ((own - self.histograms) * log_ratio).sum(dim=1) * (len(rows) > 0)
        return divergence[: self.feature_dim].mean() + divergence[self.feature_dim :].mean()
