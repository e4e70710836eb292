"""Losses that trust a row only where several views of it agree."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfod.losses.confidence import row_entropy, update_mean_probs
from sfod.losses.distributed import all_cat
from sfod.losses.needs import Need
from sfod.losses.pseudo_label import log_prob_of
from sfod.losses.rows import EPS, Loss, Rows
from sfod.registry import LOSSES


@LOSSES.register("selective_entropy")
class SelectiveEntropy(Loss):
    """SENTRY (Prabhu et al., ICCV 2021).

    Where most of the committee agrees with the row, minimise the entropy of the last member that
    agrees. Elsewhere, ties included, maximise that of the last member that does not.
    """

    needs = (Need.COMMITTEE,)

    def forward(self, rows: Rows) -> Tensor:
        if not rows.committee:
            raise ValueError("This loss needs Rows.committee.")
        predicted = rows.logits.argmax(dim=1)
        agrees = torch.stack([m.logits.argmax(dim=1) == predicted for m in rows.committee])
        consistent = 2 * agrees.sum(dim=0) > len(agrees)
        last = (agrees == consistent).cumsum(dim=0).argmax(dim=0, keepdim=True)
        entropy = torch.stack([row_entropy(m) for m in rows.committee]).gather(0, last)[0]
        return rows.mean(torch.where(consistent, entropy, -entropy))


@LOSSES.register("selective_self_training")
class SelectiveSelfTraining(Loss):
    """S4T (Prabhu et al., 2021). The defaults are sfod's; the authors released no code.

    A row is reliable if teacher and student agree, or if its confidence is above the `quantile`
    of its class in the batch. Reliable rows get cross-entropy to their own class, weighted by
    the log inverse of that class's running frequency.

    Args:
        neighbor_weight: for unreliable pixels, which take their reliable neighbours' label.
        entropy_weight: for the other unreliable rows, whose entropy is maximised.
        diversity_weight: for the mean sum of p log(frequency).
    """

    needs = (Need.TEACHER,)
    frequency: Tensor

    def __init__(
        self,
        num_classes: int,
        quantile: float = 0.5,
        exponent: float = 0.5,
        momentum: float = 0.99,
        neighbor_weight: float = 0.1,
        entropy_weight: float = 0.1,
        diversity_weight: float = 0.1,
    ) -> None:
        super().__init__()
        self.quantile, self.exponent, self.momentum = quantile, exponent, momentum
        self.neighbor_weight = neighbor_weight
        self.entropy_weight = entropy_weight
        self.diversity_weight = diversity_weight
        self.register_buffer("frequency", torch.full((num_classes,), 1 / num_classes))

    def _thresholds(self, confidence: Tensor, labels: Tensor) -> Tensor:
        """Each class's quantile of confidence over all processes, [K]; 1 for an absent class."""
        confidence, labels = all_cat(confidence), all_cat(labels)
        thresholds = confidence.new_ones(len(self.frequency))
        for label in labels.unique():
            thresholds[label] = confidence[labels == label].quantile(self.quantile)
        return thresholds

    def forward(self, rows: Rows) -> Tensor:
        probs = rows.probs.detach()
        confidence, labels = probs.max(dim=1)
        counted = rows.mass > 0.5
        thresholds = self._thresholds(confidence[counted], labels[counted])
        reliable = (labels == rows.guide.logits.argmax(dim=1)) | (confidence > thresholds[labels])

        log_frequency = (self.frequency + EPS).log()
        class_weights = -self.exponent * log_frequency
        share, neighbor_labels = _neighbors(probs, reliable, rows.grid)
        unreliable = torch.where(
            share > 0,
            -self.neighbor_weight
            * share
            * class_weights[neighbor_labels]
            * log_prob_of(rows, neighbor_labels),
            -self.entropy_weight * row_entropy(rows),
        )
        loss = torch.where(reliable, -class_weights[labels] * log_prob_of(rows, labels), unreliable)
        if self.training:
            update_mean_probs(self.frequency, rows, self.momentum)
        return rows.mean(loss + self.diversity_weight * (rows.probs * log_frequency).sum(dim=1))


def _neighbors(
    probs: Tensor, reliable: Tensor, grid: tuple[int, int, int] | None
) -> tuple[Tensor, Tensor]:
    """The reliable fraction of each pixel's eight neighbours [N], and their top class [N]."""
    if grid is None or len(probs) == 0:
        return torch.zeros_like(probs[:, 0]), probs.argmax(dim=1)
    votes = (probs * reliable[:, None]).reshape(*grid, -1).permute(0, 3, 1, 2)
    votes = F.avg_pool2d(votes, 3, stride=1, padding=1, divisor_override=8)
    votes = votes.permute(0, 2, 3, 1).reshape(probs.shape)
    return votes.sum(dim=1), votes.argmax(dim=1)
