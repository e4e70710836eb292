"""Transferable normalisation (Wang et al., NeurIPS 2019)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.registry import LAYERS
from sfod.research.shared.domain_branches import DomainBranches
from sfod.research.shared.domain_norm import DomainNorm


@LAYERS.register("transnorm")
class TransNorm(DomainBranches):
    """TransNorm (Wang et al., NeurIPS 2019): separate statistics for the source and the target, and
    more weight on the channels where the two agree.

    Each channel is multiplied by (1 + α) / 2, half of the paper's factor, so that a trained model
    starts unchanged. α comes from the running statistics, since the two domains take separate
    passes.
    """

    needs = (Need.LABELS,)

    def __init__(self, model: Any, batch: Batch, live: bool, fresh: bool) -> None:
        super().__init__(model, batch, live, fresh, 2)

    def _route(self, module: nn.Module, inputs: Any) -> None:
        self.shares = F.one_hot((self.batch.domains < 0).long(), 2).float()

    def adjust(self, norm: DomainNorm, mean: Tensor, variance: Tensor, own: Any) -> tuple[Any, ...]:
        source, target = norm.running_mean * (norm.running_var + norm.eps).rsqrt()
        closeness = 1 / (1 + (source - target).abs())
        return mean, variance, (1 + closeness / closeness.mean()) / 2
