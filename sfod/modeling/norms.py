"""Batch-norm statistics: which can be trusted, measuring them, and making them live."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.structures import ImageList
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sfod.losses.distributed import all_sum
from sfod.modeling.adapters import Pass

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
    return live or {name: layer for name, layer in layers.items() if layer.running_mean.any()}  # type: ignore[union-attr]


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
    layers: Iterable[nn.Module], images: ImageList | None, observe: Callable[[Any, Tensor], None]
) -> Iterator[None]:
    """Call `observe(layer, input as [n, C])` before each layer runs.

    With `images`, the inputs are maps of that batch, and its padding is left out.
    """

    def hook(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].movedim(1, -1)
        parts = [x]
        if images is not None and x.dim() == 4:
            down, across = (round(a / b) for a, b in zip(images.tensor.shape[2:], x.shape[1:3]))
            parts = [
                y[: -(-h // down), : -(-w // across)] for y, (h, w) in zip(x, images.image_sizes)
            ]
        if x.numel():
            observe(layer, torch.cat([part.flatten(0, -2) for part in parts]))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(hook))
        yield


@torch.no_grad()
def measure_statistics(
    model: nn.Module, passes: Iterable[Pass], rois: int, blend: float = 1.0
) -> None:
    """AdaBN (Li et al., 2016): move the stored statistics `blend` of the way to those of `passes`.

    Moments are pooled over all positions, not averaged over batches. Each layer normalises by
    its totals so far, so deep layers are measured under nearly the final statistics.
    """
    layers = statistics_layers(model)
    before = {m: (m.running_mean.clone(), m.running_var.clone()) for m in layers.values()}
    totals = {m: m.running_mean.new_zeros(3, m.num_features, dtype=torch.float64) for m in before}

    def store(layer: Any, moments: Tensor) -> None:
        count, first, second = moments
        layer.running_mean.copy_(first / count)
        layer.running_var.copy_((second / count - (first / count) ** 2).clamp(min=0))

    def add(layer: Any, features: Tensor) -> None:
        features = features.float()
        mean = features.mean(dim=0)
        variance, mean = (features - mean).square_().mean(dim=0).double(), mean.double()
        totals[layer] += len(features) * torch.stack(
            [torch.ones_like(mean), mean, variance + mean**2]
        )
        store(layer, totals[layer])

    in_backbone = [layer for name, layer in layers.items() if name.startswith("backbone.")]
    in_heads = [layer for layer in before if layer not in in_backbone]
    for run in passes:
        with observing(in_backbone, run.padded, add), observing(in_heads, None, add):
            _ = run.rows(run.sites(run.windows, rois)) if in_heads else run.maps
    for layer, (mean, variance) in before.items():
        moments = all_sum(totals[layer])
        if moments[0, 0] > 0:  # a mask head, say, never ran
            store(layer, moments)
            layer.running_mean.lerp_(mean, 1 - blend)
            layer.running_var.lerp_(variance, 1 - blend)
