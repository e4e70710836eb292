"""A classifier that reads its domain's prototype (Dubey et al., CVPR 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import backbone_of
from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import small_encoder


@LAYERS.register("domain_prototypes")
class DomainPrototypes(Layer):
    """Conditions the classifier on a prototype of the image's domain.

    A prototype is the mean embedding of a batch's images from one domain, and at test time of
    `companions` test images. The embedding is trained only to identify each image's domain.

    The paper trains the embedding first and the classifier after. Here they train together, the
    embedding is a small network, and the MLP is a residual branch that starts at zero.
    """

    tasks, needs = ("classification",), (Need.DOMAINS, Need.TWO_IMAGES_PER_DOMAIN, Need.COLOR)

    def __init__(
        self, model: Any, batch: Batch, feature_dim: int, width: int = 32, companions: int = 32
    ) -> None:
        super().__init__()
        self.batch, self.encoder, model.companions = batch, small_encoder(width), companions
        last = nn.Linear(feature_dim, feature_dim, bias=False)
        nn.init.zeros_(last.weight)
        self.mlp = nn.Sequential(nn.Linear(feature_dim + width, feature_dim), nn.ReLU(), last)
        backbone_of(model).register_forward_hook(self._condition)

    @staticmethod
    def _means(embedded: Tensor, members: Tensor) -> Tensor:
        return F.normalize(members.to(embedded), p=1, dim=-1) @ embedded

    def _condition(self, module: nn.Module, inputs: tuple[Tensor], features: Tensor) -> Tensor:
        domains = self.batch.domains
        with torch.no_grad():
            prototypes = self._means(self.encoder(inputs[0]), domains[:, None] == domains)
        return features + self.mlp(torch.cat([features, prototypes], dim=1))

    def forward(self, step: Step) -> Tensor:
        """Each image is a query, and the others are the support."""
        embedded = self.encoder(step.source.padded.tensor).float()
        present, domains = (
            torch.tensor(step.source.domains).to(embedded.device).unique(return_inverse=True)
        )
        others = 1 - torch.eye(len(domains), device=embedded.device)
        prototypes = self._means(embedded, others[:, None] * F.one_hot(domains, len(present)).T)
        return F.cross_entropy(-(embedded[:, None] - prototypes).square().sum(dim=2), domains)
