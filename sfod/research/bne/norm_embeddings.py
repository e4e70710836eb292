"""Batch-norm embeddings (Segu et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sfod.data.loader import Input
from sfod.modeling.layers import Predict
from sfod.registry import LAYERS
from sfod.research.shared.domain_branches import BranchEnsemble
from sfod.research.shared.domain_norm import DomainNorm


@LAYERS.register("bne")
class BatchNormEmbeddings(BranchEnsemble):
    """Batch-norm embeddings (Segu et al., 2023): each source domain has its own statistics.

    A test image goes through every domain's branch. The outputs are averaged with weights ∝ 1 / W,
    where W is the Wasserstein distance between the image's statistics and the domain's, summed over
    the layers.

    Only the paper's first training stage is implemented: each domain trains through its own branch.
    """

    _distances: Tensor | int = 0

    def adjust(self, norm: DomainNorm, mean: Tensor, variance: Tensor, own: Any) -> tuple[Any, ...]:
        if not self.reads_images:
            return mean, variance, 1
        own_mean, own_variance = (x[:, None] for x in own)
        squares = (own_mean - mean).square() + (own_variance.sqrt() - variance.sqrt()).square()
        self._distances = self._distances + squares.sum(dim=2)
        return own_mean, own_variance, 1

    def weights(self, predict: Predict, inputs: Sequence[Input]) -> Tensor:
        self.reads_images, self._distances = True, 0
        predict(inputs)
        self.reads_images = False
        return F.normalize(1 / (torch.as_tensor(self._distances) + 1e-6), p=1, dim=1)
