"""Multi-domain alignment layers (Mancini et al., CVPR 2018)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sfod.losses import Rows, entropy
from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import trunk
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS
from sfod.research.shared.domain_branches import DomainBranches
from sfod.research.shared.model_parts import stage, width
from sfod.research.shared.style import style_of


@LAYERS.register("mda")
class LatentBranches(DomainBranches):
    """mDA (Mancini et al., CVPR 2018): batch-norm statistics for `latent` unlabelled domains.

    A side branch softly assigns each source image to those domains. Here it is one linear layer on
    the channel means and standard deviations of the stem's output.
    """

    needs = (Need.TWO_IMAGES, Need.LABELS)

    def __init__(
        self,
        model: Any,
        batch: Batch,
        live: bool,
        fresh: bool,
        latent: int = 3,
        entropy_weight: float = 0.1,
    ) -> None:
        stem = stage(model, "stem")
        modules = list(trunk(model).modules())
        early = modules[: modules.index(stem)] + list(stem.modules())
        super().__init__(model, batch, live, fresh, latent + 1, skipped=early)
        self.entropy_weight, self.side = entropy_weight, nn.Linear(2 * width(model, stem), latent)
        self._logits: list[Tensor] = []
        stem.register_forward_hook(self._assign)

    def _assign(self, module: nn.Module, inputs: Any, x: Tensor) -> None:
        if self.batch.domains[0] >= 0:
            style = style_of(self.batch, x.detach()).flatten(1)
            centred = (style - style.mean(dim=0)) / (style.std(dim=0, correction=0) + 1e-3)
            self._logits = [self.side(centred).float()]
            self.shares = F.pad(self._logits[0].softmax(dim=1), (0, 1))

    def forward(self, step: Step) -> Tensor:
        _ = step.source.maps
        return self.entropy_weight * entropy(Rows(self._logits.pop()))
