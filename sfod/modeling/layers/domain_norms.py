"""Layers that give each of a backbone's batch norms a branch for each domain."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.losses import Rows, entropy
from sfod.modeling.batch import Batch
from sfod.modeling.domain_norm import DomainNorm
from sfod.modeling.fusion import merge_outputs
from sfod.modeling.layers.base import Layer, Outputs, Predict
from sfod.modeling.layers.style import style_of
from sfod.modeling.norms import NO_STATISTICS, backbone_layers
from sfod.modeling.places import stage, trunk, width
from sfod.modeling.step import Step
from sfod.registry import LAYERS


class _Branches(Layer):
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
        children = [(p, *child) for p in model.backbone.modules() for child in p.named_children()]
        norms = [c for c in children if type(c[2]) in (nn.BatchNorm2d, nn.SyncBatchNorm)]
        norms = norms or [c for c in children if isinstance(c[2], FrozenBatchNorm2d)]
        if not norms:
            raise SfodError("The backbone has no plain batch norm to split by domain.")
        for parent, name, norm in (c for c in norms if c[2] not in skipped):
            setattr(parent, name, DomainNorm(norm, self, branches, self.private))
        model.backbone.register_forward_pre_hook(self._route)

    def _route(self, module: nn.Module, inputs: Any) -> None:
        self.shares = F.one_hot(self.batch.domains % self.branches, self.branches).float()

    def adjust(self, norm: DomainNorm, mean: Tensor, variance: Tensor, own: Any) -> tuple[Any, ...]:
        """The mean and variance [M, C] or [N, M, C] to normalise by, and a factor on the result."""
        return mean, variance, 1


@LAYERS.register("dsbn")
class DomainSpecific(_Branches):
    """DSBN (Chang et al., CVPR 2019): a whole batch norm for each source and for the target."""

    private, needs = True, ("labels",)

    def __init__(self, model: Any, batch: Batch, live: bool, fresh: bool, domains: int) -> None:
        super().__init__(model, batch, live, fresh, domains + 1)


@LAYERS.register("transnorm")
class Transferable(_Branches):
    """TransNorm (Wang et al., NeurIPS 2019): statistics for the source and for the target, and
    more weight on the channels where the two agree.

    The factor is (1 + α) / 2, half the paper's, so that a trained model starts unchanged; and α
    comes from the running statistics, since the two domains take separate passes.
    """

    needs = ("labels",)

    def __init__(self, model: Any, batch: Batch, live: bool, fresh: bool) -> None:
        super().__init__(model, batch, live, fresh, 2)

    def _route(self, module: nn.Module, inputs: Any) -> None:
        self.shares = F.one_hot((self.batch.domains < 0).long(), 2).float()

    def adjust(self, norm: DomainNorm, mean: Tensor, variance: Tensor, own: Any) -> tuple[Any, ...]:
        source, target = norm.running_mean * (norm.running_var + norm.eps).rsqrt()
        closeness = 1 / (1 + (source - target).abs())
        return mean, variance, (1 + closeness / closeness.mean()) / 2


@LAYERS.register("mda")
class LatentBranches(_Branches):
    """mDA (Mancini et al., CVPR 2018): source images are shared out softly among `latent` sets of
    statistics, by a side branch on the stem. Domain labels are not used.

    Here the side branch is one linear layer on the stem's style.
    """

    needs = ("pairs", "labels")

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


class _Ensemble(_Branches):
    """A branch for each source. An unseen domain goes through all, and the outputs are merged."""

    needs = ("domains",)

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


@LAYERS.register("dson")
class Optimized(_Ensemble):
    """DSON (Seo et al., ECCV 2020): each source's norm mixes batch and instance statistics.

    The mixing weight is one number a domain. A detector merges its branches' boxes.

    Args:
        start: the batch statistics' first share. Near 1 keeps a trained model's function.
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


@LAYERS.register("bne")
class Embeddings(_Ensemble):
    """Batch-norm embeddings (Segu et al., 2023): only statistics are private, and a test image
    weighs each branch by the inverse of its Wasserstein distance from that domain's.

    Training is the paper's first stage alone, each domain through its own branch.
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
