"""OVANet's open head (Saito and Saenko, ICCV 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.losses.adversarial import labeled
from sfod.losses.needs import Need
from sfod.losses.rows import Loss, Rows, precise
from sfod.registry import LOSSES


def one_vs_all(rows: Rows) -> Tensor:
    """-log o of the true class - log(1 - o) of the hardest other class, with o = sigmoid(logit)."""
    rows, labels = labeled(rows)
    logits = precise(rows.logits)
    positive = logits.gather(1, labels[:, None])[:, 0]
    hardest = logits.scatter(1, labels[:, None], -torch.inf).max(dim=1).values
    return rows.mean(F.softplus(-positive) + F.softplus(hardest))


def open_set_entropy(rows: Rows) -> Tensor:
    """Mean binary entropy of o = sigmoid(logit), over rows and classes."""
    logits = precise(rows.logits)
    return rows.mean((F.softplus(logits) - logits * logits.sigmoid()).mean(dim=1))


@LOSSES.register("open_set")
class OpenSet(Loss):
    """Trains one open head by `one_vs_all` on the source and `open_set_entropy` on the target.

    One logit a class stands for the paper's two-way softmax, which it equals.
    """

    needs = (Need.SOURCE,)

    def __init__(
        self,
        num_classes: int,
        feature_dim: int,
        one_vs_all_weight: float = 0.5,
        entropy_weight: float = 0.1,
    ) -> None:
        super().__init__()
        self.one_vs_all_weight, self.entropy_weight = one_vs_all_weight, entropy_weight
        self.head = nn.Linear(feature_dim, num_classes, bias=False)

    def _open(self, rows: Rows) -> Rows:
        return Rows(self.head(rows.vectors), weights=rows.weights, labels=rows.labels)

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        return {
            "one_vs_all": self.one_vs_all_weight * one_vs_all(self._open(rows.source_rows)),
            "entropy": self.entropy_weight * open_set_entropy(self._open(rows)),
        }
