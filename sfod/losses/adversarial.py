"""Gradient reversal, and the classifier discrepancy that uses it."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from sfod.losses.needs import Need
from sfod.losses.rows import Loss, Rows
from sfod.registry import LOSSES


class _ScaleGradient(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """`x` unchanged, with its gradient multiplied by `scale`. A negative scale reverses it."""
    return _ScaleGradient.apply(x, scale)


def labeled(rows: Rows) -> tuple[Rows, Tensor]:
    """`rows` with no weight where they have no class, and labels [N] safe to index with."""
    if rows.labels is None:
        raise ValueError("This loss needs Rows.labels on the source rows.")
    return replace(rows, weights=(rows.labels >= 0).to(rows.mass)), rows.labels.clamp(min=0)


def discrepancy(first: Tensor, second: Tensor) -> Tensor:
    """L1 distance [N] between the softmaxes of two sets of logits [N, K]."""
    return (first.softmax(dim=1) - second.softmax(dim=1)).abs().sum(dim=1)


@LOSSES.register("classifier_discrepancy")
class ClassifierDiscrepancy(Loss):
    """MCD (Saito et al., CVPR 2018), with gradient reversal in place of alternating steps.

    Two extra classifiers learn to be right on the source and to disagree on the target. The
    features learn to make them agree.
    """

    needs = (Need.SOURCE,)

    def __init__(self, num_classes: int, feature_dim: int, reversal: float = 1.0) -> None:
        super().__init__()
        self.reversal = reversal
        self.heads = nn.ModuleList(nn.Linear(feature_dim, num_classes) for _ in range(2))

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        source, labels = labeled(rows.source_rows)
        first, second = (
            source.mean(F.cross_entropy(head(source.vectors), labels, reduction="none"))
            for head in self.heads
        )
        features = scale_gradient(rows.vectors, -self.reversal)
        distance = discrepancy(*(head(features) for head in self.heads))
        return {"source": first + second, "target": -rows.mean(distance)}
