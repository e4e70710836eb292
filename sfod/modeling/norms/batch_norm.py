"""Batch-norm statistics: which can be trusted, measuring them, and making them live."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfod.losses.distributed import all_sum
from sfod.modeling.adapters import DetectorPass, Pass
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import backbone_of

NORM_LAYERS = (_BatchNorm, nn.GroupNorm, nn.LayerNorm)
NO_STATISTICS = (
    "the model holds no source statistics. It has no batch norm, or only FrozenBN layers whose "
    "statistics are folded into their scales, as in detectron2's model zoo."
)


def statistics_layers(model: nn.Module) -> dict[str, Any]:
    """The batch-norm layers whose stored statistics describe the source.

    A FrozenBN layer does not count if its statistics are folded away, nor beside live layers:
    there it was frozen before source training, and the layers above were fitted to it as it is.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm | FrozenBatchNorm2d) and layer.running_mean is not None
    }
    live = {name: layer for name, layer in layers.items() if not _was_frozen(layer)}
    if any(hasattr(layer, "keeps_own_statistics") for layer in model.modules()):
        return live
    return live or {name: layer for name, layer in layers.items() if layer.running_mean.any()}  # type: ignore[union-attr]


def backbone_layers(model: nn.Module) -> list[Any]:
    """The `statistics_layers` of the backbone."""
    in_backbone = set(backbone_of(model).modules())
    return [layer for layer in statistics_layers(model).values() if layer in in_backbone]


def frozen_layers(model: nn.Module) -> list[Any]:
    """The FrozenBN layers of a model that has no live ones. Their statistics may be the source's,
    ImageNet's, or folded away."""
    live = any(not _was_frozen(layer) for layer in statistics_layers(model).values())
    kept = any(hasattr(layer, "keeps_own_statistics") for layer in model.modules())
    return [] if live or kept else [layer for layer in model.modules() if _was_frozen(layer)]


def folded_layers(model: nn.Module) -> list[Any]:
    """The `frozen_layers` of a model that has no statistics at all."""
    return [] if statistics_layers(model) else frozen_layers(model)


def _was_frozen(layer: nn.Module) -> bool:
    return isinstance(layer, FrozenBatchNorm2d | _Thawed)


class _Thawed(nn.BatchNorm2d):
    """A FrozenBN layer whose scale and shift can train. Its keys are the same, and one more."""


def thaw(model: nn.Module) -> None:
    """Replace FrozenBN by batch norm that computes the same in evaluation mode."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, FrozenBatchNorm2d):
                thawed = _Thawed(layer.num_features, layer.eps, device=layer.weight.device)
                thawed.load_state_dict(layer.state_dict(), strict=False)
                setattr(parent, name, thawed.requires_grad_(False).eval())


@contextmanager
def observing(
    layers: Iterable[nn.Module], batch: Batch | None, observe: Callable[[Any, Tensor], None]
) -> Iterator[None]:
    """Call `observe(layer, input as [n, C])` before each layer runs.

    With a `batch`, the inputs are its maps, and its padding is left out.
    """

    def hook(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].movedim(1, -1)
        parts = [x]
        if batch is not None and x.dim() == 4:
            parts = [y[:h, :w] for y, (h, w) in zip(x, batch.extents(inputs[0]).tolist())]
        if x.numel():
            observe(layer, torch.cat([part.flatten(0, -2) for part in parts]))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


def _measure(
    model: Any, layers: list[Any], passes: Iterable[Pass], rois: int, live: bool
) -> dict[Any, tuple[Tensor, Tensor]]:
    """The mean and variance of the input of each layer that runs, pooled over all positions and
    processes. If `live`, a layer meanwhile normalises by its totals so far."""
    totals = {m: m.running_mean.new_zeros(3, m.num_features, dtype=torch.float64) for m in layers}

    def moments(total: Tensor) -> tuple[Tensor, Tensor]:
        count, first, second = total
        return (first / count).float(), (second / count - (first / count) ** 2).clamp(min=0).float()

    def add(layer: Any, features: Tensor) -> None:
        features = features.float()
        mean = features.mean(dim=0)
        variance, mean = (features - mean).square_().mean(dim=0).double(), mean.double()
        totals[layer] += len(features) * torch.stack(
            [torch.ones_like(mean), mean, variance + mean**2]
        )
        if live:
            _store(layer, *moments(totals[layer]))

    backbone = set(backbone_of(model).modules())
    in_backbone, in_heads = ([m for m in layers if (m in backbone) == x] for x in (True, False))
    for run in passes:
        if isinstance(run, DetectorPass) and not run.has_features:
            with observing(layers, None, add):
                run.detections()
            continue
        with observing(in_backbone, run.announce(), add), observing(in_heads, None, add):
            _ = run.rows(run.sites(run.windows, rois)) if in_heads else run.maps
    pooled = {layer: all_sum(total) for layer, total in totals.items()}
    return {m: moments(total) for m, total in pooled.items() if total[0, 0] > 0}  # not a mask head


def _store(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.running_mean.copy_(mean)
    layer.running_var.copy_(variance)


@torch.no_grad()
def rebase(model: nn.Module, passes: Iterable[Pass], rois: int) -> None:
    """Give the `frozen_layers` the statistics of `passes`, without changing what they compute."""
    for layer, (mean, variance) in _measure(
        model, frozen_layers(model), passes, rois, False
    ).items():
        scale = layer.weight * (layer.running_var + layer.eps).rsqrt()
        layer.bias += scale * (mean - layer.running_mean)
        layer.weight.copy_(scale * (variance + layer.eps).sqrt())
        _store(layer, mean, variance)


@torch.no_grad()
def measure_statistics(
    model: nn.Module, passes: Iterable[Pass], rois: int, blend: float = 1.0
) -> None:
    """AdaBN (Li et al., 2016): move the stored statistics `blend` of the way to those of `passes`.

    Moments are pooled over all positions, not averaged over batches. Each layer normalises by
    its totals so far, so deep layers are measured under nearly the final statistics.
    """
    layers = list(statistics_layers(model).values())
    before = {m: (m.running_mean.clone(), m.running_var.clone()) for m in layers}
    for layer, moments in _measure(model, layers, passes, rois, True).items():
        _store(layer, *(old.lerp(new, blend) for old, new in zip(before[layer], moments)))
