"""Pseudo-labels from a fixed teacher: with class-wise thresholds, blended, or by patch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.losses.confidence import row_entropy
from sfod.losses.distributed import all_sum
from sfod.losses.multi_domain import ramp
from sfod.losses.needs import Need
from sfod.losses.pseudo_label import log_prob_of
from sfod.losses.rows import Loss, RowBatches, Rows
from sfod.registry import LOSSES

_BINS = 1000  # of confidence, so that any number of rows takes the same memory


@LOSSES.register("classwise_pseudo_label")
class ClasswisePseudoLabel(Loss):
    """Cross-entropy on the teacher's most confident fraction `share` of each class's rows.

    The thresholds are measured on the calibration images, and are at most `cap`. The other rows
    have zero loss.
    """

    needs = (Need.TEACHER,)
    thresholds: Tensor

    def __init__(
        self, num_classes: int, share: float = 0.5, cap: float = 0.9, refresh_period: int = 10**9
    ) -> None:
        super().__init__()
        self.share, self.cap, self.refresh_period = share, cap, refresh_period
        self.register_buffer("thresholds", torch.zeros(num_classes))

    def refresh(self, batches: RowBatches) -> None:
        counts = self.thresholds.new_zeros(len(self.thresholds), _BINS, dtype=torch.float64)
        for rows in batches():
            confidence, classes = rows.probs.max(dim=1)
            bins = (confidence * _BINS).long().clamp(max=_BINS - 1)
            counts.index_put_((classes, bins), rows.mass.double(), accumulate=True)
        below = all_sum(counts).cumsum(dim=1)
        dropped = (below <= (1 - self.share) * below[:, -1:]).sum(dim=1)
        self.thresholds.copy_((dropped / _BINS).clamp(max=self.cap))

    def forward(self, rows: Rows) -> Tensor:
        confidence, classes = rows.guide.probs.detach().max(dim=1)
        return -rows.mean(log_prob_of(rows, classes) * (confidence >= self.thresholds[classes]))


@LOSSES.register("blended_pseudo_label")
class BlendedPseudoLabel(Loss):
    """DSBN's second stage: cross-entropy to argmax((1 - λ) · teacher + λ · student).

    λ follows `ramp`. The student's probabilities are those of its training pass.
    """

    needs = (Need.TEACHER,)

    def forward(self, rows: Rows) -> Tensor:
        blend = rows.guide.probs.lerp(rows.probs, ramp(rows.progress))
        return -rows.mean(log_prob_of(rows, blend.argmax(dim=1)))


@LOSSES.register("easy_hard_patches")
class EasyHardPatches(Loss):
    """The patch-level self-supervision of SFDA for segmentation (Liu et al., CVPR 2021).

    At each position of a `grid`, the half of the batch's patches with the lower entropy is easy,
    and the rest is hard. A discriminator learns to tell them apart. The model learns, with the
    weight `strength`, to make its hard patches pass for easy.
    """

    needs = (Need.SEGMENTER, Need.TWO_IMAGES)

    def __init__(self, num_classes: int, grid: int = 4, strength: float = 0.01) -> None:
        super().__init__()
        self.grid, self.strength = grid, strength
        self.discriminator = nn.Sequential(
            nn.Conv2d(num_classes + grid**2, 32, 3, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(32, 1, 3, 2, 1),
        )

    def split(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Patches [B, P, K + P, h, w] of probabilities and position, and which [B, P] are hard."""
        assert rows.grid is not None
        count, m, (h, w) = rows.grid[0], self.grid, (max(n // self.grid, 1) for n in rows.grid[1:])
        maps = torch.cat([row_entropy(rows)[:, None], rows.probs], dim=1).view(*rows.grid, -1)
        maps = F.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2), (m * h, m * w))
        patches = maps.reshape(count, -1, m, h, m, w).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
        hard = patches[:, :, 0].mean(dim=(2, 3)).argsort(dim=0).argsort(dim=0) >= count // 2
        place = torch.eye(m * m, device=maps.device)[None, ..., None, None]
        return torch.cat([patches[:, :, 1:], place.expand(count, -1, -1, h, w)], dim=2), hard

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        patches, hard = self.split(rows)
        domain_logits = self.discriminator(patches.flatten(0, 1).detach())  # positive for easy
        signs = torch.where(hard.flatten(), 1.0, -1.0)[:, None, None, None]
        fixed = {name: value.detach() for name, value in self.discriminator.named_parameters()}
        fooled = torch.func.functional_call(self.discriminator, fixed, patches[hard])
        return {
            "discriminator": F.softplus(signs * domain_logits).mean(),
            "model": self.strength * F.softplus(-fooled).mean(),
        }
