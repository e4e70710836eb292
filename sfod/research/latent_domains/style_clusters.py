"""A mixture of latent domains (Matsuura and Harada, AAAI 2020)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.losses import entropy, scale_gradient
from sfod.losses.distributed import all_cat
from sfod.losses.multi_domain import ramp, row_discriminator
from sfod.losses.needs import Need
from sfod.modeling.adapters import Passes
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import stage, width
from sfod.research.shared.style import style_of


@LAYERS.register("latent_domains")
class LatentDomains(Layer):
    """Clusters the source images by style, and trains the features adversarially against a
    discriminator of the clusters.

    The paper stores each image's cluster. This stores the centres and assigns each batch as it
    comes, without PCA. After each clustering, Hungarian matching keeps the clusters' numbers.
    """

    tasks, stays, needs = ("classification",), False, (Need.LABELS,)
    centres: Tensor
    sizes: Tensor

    def __init__(
        self,
        model: Any,
        batch: Batch,
        feature_dim: int,
        clusters: int = 3,
        after: Sequence[str] = ("res2", "res3"),
        refresh_period: int = 40,
    ) -> None:
        super().__init__()
        self.batch, self.refresh_period = batch, refresh_period
        self.discriminator = row_discriminator(feature_dim, clusters)
        channels = sum(width(model, stage(model, name)) for name in after)
        self.register_buffer("centres", torch.zeros(clusters, 2 * channels))
        self.register_buffer("sizes", torch.ones(clusters))
        self._styles: dict[nn.Module, Tensor] = {}
        for name in after:
            stage(model, name).register_forward_hook(self._record_style)

    def _record_style(self, module: nn.Module, inputs: Any, x: Tensor) -> None:
        self._styles[module] = style_of(self.batch, x.detach()).flatten(1)

    def _style(self, run: Any) -> Tensor:
        _ = run.maps
        return torch.cat(list(self._styles.values()), dim=1)

    def refresh(self, passes: Passes) -> None:
        from scipy.optimize import linear_sum_assignment  # both are slow to import
        from sklearn.cluster import KMeans

        styles = all_cat(torch.cat([self._style(run) for run in passes()]))
        if len(styles) < len(self.centres):
            raise SfodError(f"{len(styles)} images are too few for {len(self.centres)} clusters.")
        found = KMeans(len(self.centres), n_init=3, random_state=0).fit(styles.cpu().numpy())
        centres = styles.new_tensor(found.cluster_centers_)
        order = linear_sum_assignment(torch.cdist(self.centres, centres).cpu())[1]
        self.centres.copy_(centres[order])
        self.sizes.copy_(self.assign(styles).bincount(minlength=len(centres)).clamp(min=1))

    def assign(self, styles: Tensor) -> Tensor:
        """The nearest centre [N]."""
        return torch.cdist(styles, self.centres).argmin(dim=1)

    def forward(self, step: Step) -> dict[str, Tensor]:
        rows, clusters = step.source_rows, self.assign(self._style(step.source))
        logits = self.discriminator(scale_gradient(rows.vectors, -ramp(rows.progress))).float()
        return {
            "cluster": F.cross_entropy(logits, clusters, weight=1 / self.sizes),
            "entropy": ramp(rows.progress) * entropy(rows),
        }
