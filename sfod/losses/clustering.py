"""Local structure clustering from G-SFDA (Yang et al., ICCV 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfod.losses.confidence import diversity, evenly_spaced
from sfod.losses.distributed import all_cat, push
from sfod.losses.rows import EPS, Loss, Rows
from sfod.registry import LOSSES


@LOSSES.register("local_structure")
class LocalStructure(Loss):
    """-Mean sum over a row's nearest stored neighbours s of log(p · s), plus `diversity`.

    G-SFDA keeps one bank entry per image. This bank holds the latest `size` rows, so it serves
    pixels and RoIs too, and fills as training goes. An image's new rows replace its old ones,
    and rows of one image are never each other's neighbours.
    """

    bank_features: Tensor
    bank_probs: Tensor
    bank_groups: Tensor

    def __init__(
        self, num_classes: int, feature_dim: int, neighbors: int = 2, size: int = 2048
    ) -> None:
        super().__init__()
        if not 0 < neighbors <= size:
            raise ValueError("neighbors must lie between 1 and size")
        self.neighbors = neighbors
        self.register_buffer("bank_features", torch.zeros(size, feature_dim))
        self.register_buffer("bank_probs", torch.zeros(size, num_classes))  # all zero: empty
        self.register_buffer("bank_groups", torch.full((size,), -1))

    def forward(self, rows: Rows) -> Tensor:
        directions = F.normalize(rows.vectors.detach(), dim=1)
        similarity = directions @ self.bank_features.to(directions.dtype).T
        excluded = ~self.bank_probs.any(dim=1)
        if rows.groups is not None:
            excluded = excluded | (rows.groups[:, None] == self.bank_groups)
        closeness, nearest = similarity.masked_fill(excluded, -torch.inf).topk(
            self.neighbors, dim=1
        )
        agreement = (rows.probs[:, None] * self.bank_probs[nearest]).sum(dim=2)
        loss = -rows.mean(((agreement + EPS).log() * closeness.isfinite()).sum(dim=1))
        if self.training:
            self._store(rows, directions)
        return loss + diversity(rows)

    def _store(self, rows: Rows, directions: Tensor) -> None:
        kept = evenly_spaced(rows, max(len(self.bank_probs) // 8, 1))
        groups = torch.full_like(kept, -1)
        if rows.groups is not None:
            groups = rows.groups[kept]
            self.bank_probs[torch.isin(self.bank_groups, all_cat(groups))] = 0
        push(self.bank_features, directions[kept])
        push(self.bank_probs, rows.probs[kept])
        push(self.bank_groups, groups)
