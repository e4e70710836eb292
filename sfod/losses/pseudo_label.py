"""Losses towards the teacher's prediction or, without a teacher, the row's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfod.losses.distributed import all_sum
from sfod.losses.needs import Need
from sfod.losses.rows import EPS, Loss, RowBatches, Rows, precise
from sfod.registry import LOSSES


def log_prob_of(rows: Rows, labels: Tensor) -> Tensor:
    """log p of each row's label, [N]."""
    return rows.log_probs.gather(1, labels[:, None])[:, 0]


@LOSSES.register()
def hard_pseudo_label(rows: Rows, threshold: float = 0.0) -> Tensor:
    """Cross-entropy to the predicted class. Rows under `threshold` have zero loss."""
    confidence, labels = rows.guide.probs.detach().max(dim=1)
    return -rows.mean(log_prob_of(rows, labels) * (confidence >= threshold))


@LOSSES.register("soft_pseudo_label")
class SoftPseudoLabel(Loss):
    """KL(teacher || student), which has the gradient of their cross-entropy.

    A `temperature` below 1 sharpens the teacher.
    """

    needs = (Need.TEACHER,)

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if temperature <= 0:
            raise ValueError("temperature must be positive")
        self.temperature = temperature

    def forward(self, rows: Rows) -> Tensor:
        target = (precise(rows.guide.logits.detach()) / self.temperature).log_softmax(dim=1)
        return rows.mean((target.exp() * (target - rows.log_probs)).sum(dim=1))


@LOSSES.register()
def generalized_cross_entropy(rows: Rows, q: float = 0.8) -> Tensor:
    """(1 - p^q) / q of the predicted class, robust to wrong labels. RPL (Rusak et al.)."""
    if not 0 < q <= 1:
        raise ValueError(f"q must lie in (0, 1], not {q}")
    log_prob = log_prob_of(rows, rows.guide.logits.argmax(dim=1))
    return rows.mean(-torch.expm1(q * log_prob) / q)


@LOSSES.register("centroid_pseudo_label")
class CentroidPseudoLabel(Loss):
    """Cross-entropy to the nearest class centroid by cosine. SHOT (Liang et al., ICML 2020).

    SHOT stores a label per image. Pixels and RoIs have no stable index, so this stores the
    centroids and labels each batch as it comes. A class without rows has no centroid.
    """

    centroids: Tensor

    def __init__(self, num_classes: int, feature_dim: int, refresh_period: int = 50) -> None:
        super().__init__()
        self.refresh_period = refresh_period
        self.register_buffer("centroids", torch.zeros(num_classes, feature_dim + 1))

    @staticmethod
    def _directions(rows: Rows) -> Tensor:
        return F.normalize(F.pad(rows.vectors.detach(), (0, 1), value=1.0), dim=1)

    def assign(self, rows: Rows) -> Tensor:
        """Each row's nearest centroid, [N]."""
        directions = self._directions(rows)
        similarity = directions @ self.centroids.to(directions.dtype).T
        return similarity.masked_fill(~self.centroids.any(dim=1), -2).argmax(dim=1)

    @torch.no_grad()
    def refresh(self, batches: RowBatches) -> None:
        """Centroids weighted by the predictions, then once more by their own assignments."""
        classes = len(self.centroids)
        for soft in (True, False):
            sums = torch.zeros_like(self.centroids)
            wins = torch.zeros_like(self.centroids[:, 0])
            for rows in batches():
                won = F.one_hot(rows.logits.argmax(dim=1) if soft else self.assign(rows), classes)
                weights = (rows.probs if soft else won) * rows.mass[:, None]
                sums += weights.T @ self._directions(rows)
                wins += (won * rows.mass[:, None]).sum(dim=0)
            present = all_sum(wins)[:, None] > EPS
            self.centroids.copy_(F.normalize(all_sum(sums), dim=1) * present)

    def forward(self, rows: Rows) -> Tensor:
        return -rows.mean(log_prob_of(rows, self.assign(rows.guide))) * self.centroids.any()
