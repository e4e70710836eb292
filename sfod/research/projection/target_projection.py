"""Label-preserving target projection (Pandey et al., CVPR 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.data.loader import Input
from sfod.losses.distributed import all_cat
from sfod.losses.needs import Need
from sfod.modeling.adapters import Passes
from sfod.modeling.layers import Layer, Outputs, Predict
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS


def elbow(losses: Tensor) -> Tensor:
    """For curves [T, N], the step [N] that lies furthest below the line between their ends."""
    along = torch.linspace(0, 1, len(losses), device=losses.device)[:, None]
    return (torch.lerp(losses[0], losses[-1], along) - losses).argmax(dim=0)


@LAYERS.register("target_projection")
class TargetProjection(Layer):
    """Projects each test feature onto the source's feature manifold before classifying it.

    A pairwise loss trains the features so that those of one class have a high cosine similarity. A
    VAE is then fitted to the source's features. At test time, a search in its latent space finds
    the generated feature nearest in cosine distance.

    Unlike in the paper, the classifier trains along with the metric. The search is short, uses Adam
    from the prior's mean, and stops at the `elbow` rather than the greatest second difference.
    """

    tasks, needs = ("classification",), (Need.TWO_IMAGES, Need.LABELS)

    def __init__(
        self,
        feature_dim: int,
        latent: int = 32,
        temperature: float = 0.1,
        fitting_steps: int = 600,
        search_steps: int = 100,
    ) -> None:
        super().__init__()
        self.latent, self.temperature = latent, temperature
        self.fitting_steps, self.search_steps = fitting_steps, search_steps
        self.generator = _mlp(latent, feature_dim)

    def forward(self, step: Step) -> Tensor:
        rows = step.source_rows
        assert rows.labels is not None
        directions, labels = (
            F.normalize(rows.vectors[rows.labels >= 0]),
            rows.labels[rows.labels >= 0],
        )
        cosines, same = (directions @ directions.T).float(), (labels[:, None] == labels).float()
        total = F.binary_cross_entropy_with_logits(
            cosines / self.temperature, same, reduction="sum"
        )
        return total / max(same.numel(), 1)

    def finish(self, passes: Passes) -> None:
        features = all_cat(torch.cat([run.rows(None).vectors for run in passes()]))
        torch.manual_seed(0)  # every process fits the same
        encoder = _mlp(features.shape[1], 2 * self.latent).to(features.device)
        optimizer = torch.optim.Adam([*encoder.parameters(), *self.generator.parameters()], 1e-3)
        with torch.enable_grad():
            for _ in range(self.fitting_steps):
                x = features[torch.randint(len(features), (64,))]
                mean, log_variance = encoder(x).chunk(2, dim=1)
                error = self.generator(mean + torch.randn_like(mean) * (log_variance / 2).exp()) - x
                divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
                optimizer.zero_grad()
                (error.abs().sum() + error.square().sum() + divergence).backward()
                optimizer.step()

    def project(self, features: Tensor) -> Tensor:
        """The projections [N, D] of `features`."""
        point = features.new_zeros(len(features), self.latent, requires_grad=True)
        optimizer, path, losses = torch.optim.Adam([point], 0.05), [], []
        with torch.enable_grad():
            for _ in range(self.search_steps):
                generated = self.generator(point)
                loss = 1 - F.cosine_similarity(generated, features.detach())
                (point.grad,) = torch.autograd.grad(loss.sum(), point)
                optimizer.step()
                path.append(generated.detach())
                losses.append(loss.detach())
        return torch.stack(path)[elbow(torch.stack(losses)), torch.arange(len(features))]

    def predict(self, model: Any, predict: Predict, inputs: Sequence[Input]) -> Outputs:
        with model.head.register_forward_pre_hook(lambda _, given: self.project(given[0])):
            return predict(inputs)


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 256), nn.LeakyReLU(), nn.Linear(256, outputs))
