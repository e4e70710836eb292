"""Sparse domain attention from G-SFDA (Yang et al., ICCV 2021)."""

from typing import Any

import torch
from torch import Tensor, nn

from sfod.modeling.adapters.batch import Batch
from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import row_layers


@LAYERS.register("domain_attention")
class DomainAttention(Layer):
    """Sparse domain attention: a bottleneck before the classifier, with a mask for each domain.

    Source training learns both masks. Adaptation predicts through the target's mask and blocks the
    gradient of the units in the source's, which preserves the source accuracy.

    Unlike in the paper, the bottleneck starts as the identity and has no norm layer, and each
    source row goes through one mask at random instead of both.

    Args:
        domain: "source" or "target", the mask to predict with.
    """

    tasks = ("detection", "classification")

    def __init__(
        self,
        model: Any,
        batch: Batch,
        feature_dim: int,
        fresh: bool,
        domain: str = "target",
        sparsity: float = 0.75,
    ) -> None:
        super().__init__()
        if domain not in ("source", "target"):
            raise ValueError("domain must be source or target")
        self.batch, self.domain, self.sparsity, self.adapting = batch, domain, sparsity, not fresh
        self.bottleneck = nn.Linear(feature_dim, feature_dim)
        nn.init.eye_(self.bottleneck.weight)
        nn.init.zeros_(self.bottleneck.bias)
        self.embeddings = nn.Parameter(torch.randn(2, feature_dim) / 10)
        row_layers(model)[0].register_forward_hook(self._attend)

    @property
    def masks(self) -> Tensor:
        """[2, D], the source's first: sigmoid(100 e), with the gradient of sigmoid(e)."""
        soft = self.embeddings.sigmoid()
        return (100 * self.embeddings).sigmoid().detach() + soft - soft.detach()

    def _attend(self, module: nn.Module, inputs: Any, features: Tensor) -> Tensor:
        drawn = self.training and not self.adapting
        which = torch.randint(2, (len(features),)) if drawn else int(self.domain == "target")
        return self.bottleneck(features) * self.masks[which]

    def scope(self, model: Any) -> None:
        super().scope(model)
        if self.adapting:
            free = self.masks[0] < 0.5
            self.embeddings.requires_grad_(False)
            self.bottleneck.weight.register_hook(lambda gradient: gradient * free[:, None])
            self.bottleneck.bias.register_hook(lambda gradient: gradient * free)
            for reader in row_layers(model)[1]:
                reader.weight.requires_grad_(True).register_hook(lambda gradient: gradient * free)

    def forward(self, step: Step) -> dict[str, Tensor]:
        return {} if self.adapting else {"sparsity": self.sparsity * self.masks.mean()}
