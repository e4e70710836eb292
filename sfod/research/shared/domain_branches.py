"""Layers that give each of a backbone's batch norms a branch for each domain."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import backbone_of
from sfod.modeling.fusion import merge_outputs
from sfod.modeling.layers import Layer, Outputs, Predict
from sfod.modeling.norms.batch_norm import NO_STATISTICS, backbone_layers
from sfod.research.shared.domain_norm import DomainNorm


class DomainBranches(Layer):
    """Sends each image through its domain's branch, and the target through the last.

    Attributes:
        private: whether each branch has its own scale and shift.
        reads_images: whether `adjust` needs each image's own moments at test time too.
    """

    private: ClassVar[bool] = False
    reads_images = False

    def __init__(
        self,
        model: Any,
        batch: Batch,
        live: bool,
        fresh: bool,
        branches: int,
        skipped: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        if fresh and not backbone_layers(model):
            raise SfodError(f"Norms cannot be split by domain: {NO_STATISTICS}")
        self.batch, self.live, self.branches = batch, live, branches
        self.shares = torch.ones(0, branches)
        children = [
            (p, *child) for p in backbone_of(model).modules() for child in p.named_children()
        ]
        norms = [c for c in children if type(c[2]) in (nn.BatchNorm2d, nn.SyncBatchNorm)]
        norms = norms or [c for c in children if isinstance(c[2], FrozenBatchNorm2d)]
        if not norms:
            raise SfodError("The backbone has no plain batch norm to split by domain.")
        for parent, name, norm in (c for c in norms if c[2] not in skipped):
            setattr(parent, name, DomainNorm(norm, self, branches, self.private))
        backbone_of(model).register_forward_pre_hook(self._route)

    def _route(self, module: nn.Module, inputs: Any) -> None:
        self.shares = F.one_hot(self.batch.domains % self.branches, self.branches).float()

    def adjust(self, norm: DomainNorm, mean: Tensor, variance: Tensor, own: Any) -> tuple[Any, ...]:
        """The mean and variance [M, C] or [N, M, C] to normalise by, and a factor on the result."""
        return mean, variance, 1


class BranchEnsemble(DomainBranches):
    """A branch for each source. A test image goes through all, and the outputs are averaged."""

    needs = (Need.DOMAINS,)

    def __init__(self, model: Any, batch: Batch, live: bool, fresh: bool, domains: int) -> None:
        super().__init__(model, batch, live, fresh, max(domains, 1))
        self.chosen: int | None = None

    def _route(self, module: nn.Module, inputs: Any) -> None:
        super()._route(module, inputs)
        if self.chosen is not None:
            self.shares = F.one_hot(self.batch.domains * 0 + self.chosen, self.branches).float()

    def weights(self, predict: Predict, inputs: Sequence[Input]) -> Tensor:
        """[N, M], how much each branch counts for each image."""
        return torch.full((len(inputs), self.branches), 1 / self.branches)

    def predict(self, model: Any, predict: Predict, inputs: Sequence[Input]) -> Outputs:
        weights, outputs = self.weights(predict, inputs), []
        for index in range(self.branches):
            self.chosen = index
            outputs.append(predict(inputs))
        self.chosen = None
        return [merge_outputs(image, shares) for image, shares in zip(zip(*outputs), weights)]
