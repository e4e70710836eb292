"""What a loss sees, and the base class of losses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from sfod.losses.needs import Need

EPS = 1e-8


@dataclass(frozen=True)
class Rows:
    """N predictions over K classes: one per image, pixel or RoI.

    Attributes:
        logits: [N, K].
        features: [N, D], the input of the last classifier layer.
        weights: [N], how much each row counts. All count alike when absent.
        labels: [N] on source rows, -1 where a row has no class.
        groups: [N], the index in the data set of each row's image.
        domains: [N] on source rows, the index of each row's data set.
        progress: the fraction of the run's steps that is done.
        grid: (B, H, W) when the rows are pixels in that order.
        teacher: the same rows, predicted on the plain images without gradient.
        committee: the same rows, predicted on several augmented copies.
        source: other rows, from the labelled source images of the same step.
    """

    logits: Tensor
    features: Tensor | None = None
    weights: Tensor | None = None
    labels: Tensor | None = None
    groups: Tensor | None = None
    grid: tuple[int, int, int] | None = None
    teacher: "Rows | None" = None
    committee: tuple["Rows", ...] = ()
    source: "Rows | None" = None
    domains: Tensor | None = None
    progress: float = 1.0

    def __len__(self) -> int:
        return len(self.logits)

    @property
    def log_probs(self) -> Tensor:
        """[N, K] in at least float32."""
        return precise(self.logits).log_softmax(dim=1)

    @property
    def probs(self) -> Tensor:
        """[N, K] in at least float32."""
        return precise(self.logits).softmax(dim=1)

    @property
    def vectors(self) -> Tensor:
        """The features [N, D] in at least float32, for a loss that requires them."""
        if self.features is None:
            raise ValueError("This loss needs Rows.features.")
        return precise(self.features)

    @property
    def mass(self) -> Tensor:
        """The weights [N] without gradient; ones when there are none."""
        weights = self.logits.new_ones(len(self)) if self.weights is None else self.weights
        return weights.detach().to(torch.promote_types(self.logits.dtype, torch.float32))

    @property
    def guide(self) -> "Rows":
        """The rows that pseudo-labels come from: the teacher's, or else these."""
        return self if self.teacher is None else self.teacher

    @property
    def source_rows(self) -> "Rows":
        """The source rows, for a loss that requires them."""
        if self.source is None:
            raise ValueError("This loss needs Rows.source.")
        return self.source

    def mean(self, values: Tensor) -> Tensor:
        """Weighted mean of `values` [N, ...] over the rows. With no rows, a differentiable zero."""
        mass = self.mass.reshape(-1, *[1] * (values.dim() - 1))
        return (values * mass).sum(dim=0) / mass.sum().clamp(min=EPS)

    def thinned(self, most: int) -> "Rows":
        """The logits, features and weights of about `most` evenly spaced rows, or of all."""
        kept = slice(None, None, (len(self) // most) | 1)  # odd, so as not to follow a grid
        features = None if self.features is None else self.features[kept].contiguous()
        return Rows(self.logits[kept].contiguous(), features, self.mass[kept])

    def foreground(self) -> "Rows":
        """A detector's rows without their last, background class, weighted by 1 - p(background).

        Over all K + 1 classes, "everything is background" would minimise most losses.
        """
        return replace(
            self,
            logits=self.logits[:, :-1],
            weights=self.mass * (1 - self.guide.probs[:, -1].detach()),
            teacher=None if self.teacher is None else self.teacher.foreground(),
            committee=tuple(member.foreground() for member in self.committee),
            source=None if self.source is None else self.source.foreground(),
        )


# Each call yields the rows of the calibration images (`SFOD.SURVEY_IMAGES`), batch by batch.
RowBatches = Callable[[], Iterable[Rows]]


class Loss(nn.Module):
    """A loss over rows. Whatever it must remember goes in buffers, which are saved with the run.

    Attributes:
        needs: what the run must provide, such as `Need.TEACHER` for `Rows.teacher`.
        refresh_period: steps between calls of `refresh`; 0 for a loss that has none.
    """

    needs: ClassVar[tuple[Need, ...]] = ()
    refresh_period: int = 0

    def __init__(self) -> None:
        super().__init__()

    def refresh(self, batches: RowBatches) -> None:
        """Recompute state from plain target images, predicted in evaluation mode."""


def precise(x: Tensor) -> Tensor:
    """Half-precision tensors as float32; others unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
