"""Domain-specific optimised normalisation (Seo et al., ECCV 2020)."""

from typing import Any

import torch
from torch import Tensor, nn

from sfod.modeling.adapters.batch import Batch
from sfod.registry import LAYERS
from sfod.research.shared.domain_branches import BranchEnsemble
from sfod.research.shared.domain_norm import DomainNorm


@LAYERS.register("dson")
class DomainSpecificOptimizedNorm(BranchEnsemble):
    """DSON (Seo et al., ECCV 2020): each source's norm mixes batch and instance statistics.

    The mixing weight is one scalar per domain. A detector merges its branches' boxes.

    Args:
        start: the initial weight of the batch statistics. Near 1, a trained model is unchanged.
    """

    private, reads_images = True, True

    def __init__(
        self, model: Any, batch: Batch, live: bool, fresh: bool, domains: int, start: float = 0.5
    ) -> None:
        super().__init__(model, batch, live, fresh, domains)
        self.mixing = nn.Parameter(torch.full((self.branches, 1), float(start)).logit(1e-4))

    def adjust(self, norm: DomainNorm, mean: Tensor, variance: Tensor, own: Any) -> tuple[Any, ...]:
        share = self.mixing.sigmoid()
        return own[0][:, None].lerp(mean, share), own[1][:, None].lerp(variance, share), 1
