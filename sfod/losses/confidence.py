"""Losses that make predictions confident, and the terms that keep them from using one class."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfod.losses.distributed import all_sum, push
from sfod.losses.rows import EPS, Loss, Rows, precise
from sfod.registry import LOSSES


def row_entropy(rows: Rows) -> Tensor:
    """H(p) of each row, [N]."""
    log_probs = rows.log_probs
    return -(log_probs.exp() * log_probs).sum(dim=1)


@LOSSES.register()
def entropy(rows: Rows) -> Tensor:
    """Mean H(p). TENT (Wang et al., ICLR 2021)."""
    return rows.mean(row_entropy(rows))


@LOSSES.register()
def diversity(rows: Rows) -> Tensor:
    """-H(mean p): minimal when the batch predicts all classes equally often."""
    mean = rows.mean(rows.probs)
    return (mean * (mean + EPS).log()).sum()


@LOSSES.register()
def information_maximization(rows: Rows) -> Tensor:
    """Mean H(p) - H(mean p). SHOT (Liang et al., ICML 2020)."""
    return entropy(rows) + diversity(rows)


@LOSSES.register()
def maximum_squares(rows: Rows) -> Tensor:
    """-Mean sum of p². Its gradient grows only linearly with confidence."""
    return -rows.mean(rows.probs.square().sum(dim=1))


def log_odds(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of each class, [N, K], exact where p rounds to 1. Zero when K is 1."""
    logits = precise(logits)
    classes = logits.shape[1]
    if classes == 1:
        return logits * 0
    # Only the top class can round to 1. Leave it out of the sum instead of subtracting it.
    top = torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.argmax(1, True), True)
    log_probs = logits.log_softmax(dim=1)
    rest_of_top = log_probs.masked_fill(top, -torch.inf).logsumexp(dim=1, keepdim=True)
    rest = torch.log1p(-log_probs.exp().masked_fill(top, 0))
    return log_probs - torch.where(top, rest_of_top, rest)


@LOSSES.register()
def hard_likelihood_ratio(rows: Rows) -> Tensor:
    """-Mean log-odds of the predicted class. HLR (Mummadi et al., 2021)."""
    return -rows.mean(log_odds(rows.logits).max(dim=1).values)


@LOSSES.register()
def soft_likelihood_ratio(rows: Rows) -> Tensor:
    """-Mean of the log-odds weighted by p. SLR (Mummadi et al., 2021)."""
    return -rows.mean((rows.probs * log_odds(rows.logits)).sum(dim=1))


def update_mean_probs(running: Tensor, rows: Rows, momentum: float) -> None:
    """Move `running` [K] towards the mean prediction of all processes' rows, if there are any."""
    total = all_sum(rows.mass @ rows.probs)
    mean = torch.where(total.sum() > 0, total / total.sum().clamp(min=EPS), running)
    running.lerp_(mean.to(running.dtype), 1 - momentum)


@LOSSES.register("class_distribution")
class ClassDistribution(Loss):
    """KL(running mean of p || prior), as used with HLR and SLR. The mean starts at the prior."""

    prior: Tensor
    running: Tensor

    def __init__(
        self, num_classes: int, momentum: float = 0.9, prior: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        shares = torch.ones(num_classes) if prior is None else torch.tensor(prior).float()
        if len(shares) != num_classes or shares.min() <= 0:
            raise ValueError(f"prior must hold {num_classes} positive numbers")
        self.momentum = momentum
        self.register_buffer("prior", shares / shares.sum())
        self.register_buffer("running", shares / shares.sum())

    def forward(self, rows: Rows) -> Tensor:
        mixed = self.momentum * self.running + (1 - self.momentum) * rows.mean(rows.probs)
        if self.training:
            update_mean_probs(self.running, rows, self.momentum)
        return (mixed * ((mixed + EPS) / self.prior).log()).sum() * (len(rows) > 0)


@LOSSES.register("information_entropy")
class InformationEntropy(Loss):
    """Mean sum of p log q, where q is the histogram of the latest hard predictions. SENTRY.

    Each class starts with one count, so a class missing from the queue keeps a finite weight.
    """

    queue: Tensor

    def __init__(self, num_classes: int, size: int = 256) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.register_buffer("queue", torch.full((size,), -1))

    def forward(self, rows: Rows) -> Tensor:
        counts = 1 + torch.bincount(self.queue + 1, minlength=self.num_classes + 1)[1:]
        loss = rows.mean((rows.probs * (counts / counts.sum()).log()).sum(dim=1))
        if self.training:
            push(self.queue, rows.logits.argmax(dim=1)[evenly_spaced(rows, len(self.queue))])
        return loss


def evenly_spaced(rows: Rows, most: int) -> Tensor:
    """Indices of at most `most` rows with weight above one half, evenly spaced among them."""
    kept = (rows.mass > 0.5).nonzero()[:, 0]
    count = min(most, len(kept))
    return kept[torch.arange(count, device=kept.device) * len(kept) // max(count, 1)]
