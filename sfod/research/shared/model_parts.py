"""Helpers for layers and losses that reach into a model's stages."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.modeling.adapters import Pass
from sfod.modeling.adapters.parts import backbone_of, stages, trunk


def stage(model: Any, name: str) -> nn.Module:
    """One of `stages`, or any module of the trunk by its own name."""
    known = dict(trunk(model).named_modules()) | stages(model)
    if name not in known:
        names = ", ".join(stages(model) or list(known)[1:12])
        raise SfodError(f"The backbone has no stage '{name}'. It has {names}.")
    return known[name]


class _Reached(Exception):
    """Carries a stage's output out of the backbone, so that the rest is not computed."""


def output_of(model: Any, name: str, images: Tensor) -> Tensor:
    """A stage's feature maps for normalised `images`. `model.sfod_batch` must describe them."""

    def leave(module: nn.Module, inputs: Any, output: Tensor) -> None:
        raise _Reached(output)

    try:
        with stage(model, name).register_forward_hook(leave):
            backbone_of(model)(images)
    except _Reached as reached:
        return reached.args[0]
    raise SfodError(f"The backbone never runs its module '{name}'.")


def width(model: Any, part: nn.Module) -> int:
    """The number of output channels of a stage or block."""
    modules = list(trunk(model).modules())
    so_far = modules[: modules.index(list(part.modules())[-1]) + 1]
    return next((m.out_channels for m in reversed(so_far) if isinstance(m, nn.Conv2d)), 3)


def branch(model: Any, after: str, outputs: int, depth: int = 4) -> nn.Sequential:
    """A classifier on a stage's maps: copies of the next `depth` stages, pooling, and a head."""
    known, names = stages(model), list(stages(model))
    later = names[names.index(after) + 1 :][:depth] if after in names else []
    copies = [copy.deepcopy(known[name]).requires_grad_(True) for name in later]
    channels = width(model, stage(model, [after, *later][-1]))
    return nn.Sequential(
        *copies, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)
    )


def row_layers(model: Any) -> tuple[nn.Module, list[nn.Linear]]:
    """The module that gives the rows' features, and the linear layers that read them."""
    if isinstance(getattr(model, "head", None), nn.Linear):
        return backbone_of(model), [model.head]
    heads = getattr(model, "roi_heads", None)
    if heads is None or isinstance(getattr(heads, "box_head", nn.ModuleList()), nn.ModuleList):
        raise SfodError("This needs a classifier, or an R-CNN with one box head (not C4).")
    return heads.box_head, [heads.box_predictor.cls_score, heads.box_predictor.bbox_pred]


def small_encoder(outputs: int, channels: int = 32) -> nn.Sequential:
    """Images [N, 3, H, W] -> [N, outputs], by a network just large enough to tell styles apart."""
    layers: list[nn.Module] = [nn.AdaptiveAvgPool2d(64)]
    for inputs in (3, channels, channels):
        layers += [nn.Conv2d(inputs, channels, 3, 2, 1), nn.LeakyReLU(0.1)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs)
    )


def restrict_gradient(loss: Tensor, parameters: Any) -> Tensor:
    """`loss`, with its gradient computed now and passed to `parameters` alone.

    This lets adversaries train in one backward pass instead of in alternating steps.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not (trained and loss.requires_grad):
        return loss.detach()
    gradients = torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True)
    zeros = [((p - p.detach()) * g).sum() for p, g in zip(trained, gradients) if g is not None]
    return sum(zeros, loss.detach())


def task_loss(run: Pass, records: Sequence[Input]) -> Tensor:
    """The sum of the model's own losses on labelled inputs."""
    losses = run.supervised([record[run.label_key] for record in records])
    return torch.stack(list(losses.values())).sum()
