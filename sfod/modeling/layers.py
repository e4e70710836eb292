"""The layer interface, and how a model comes to hold layers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from torch import nn

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.modeling.adapters import Pass, Passes
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.interface import NO_FEATURES
from sfod.modeling.adapters.parts import device_of
from sfod.modeling.meta_arch.step import Term
from sfod.registry import ADAPTERS, LAYERS

Outputs = list[dict[str, Any]]
Predict = Callable[[Sequence[Input]], Outputs]


class Layer(Term):
    """Something added to a plain model. Its constructor hooks it in, and keeps no reference to
    the model. If it defines `forward(step)`, that is its loss while the config names it.

    Attributes:
        tasks: those that it works for.
        stays: whether it is part of the exported model. If not, it must do nothing in
            evaluation mode.
        arguments: what rebuilds it from a checkpoint.
    """

    tasks: ClassVar[tuple[str, ...]] = ("detection", "classification", "segmentation")
    stays: ClassVar[bool] = True
    arguments: dict[str, Any]

    @property
    def has_loss(self) -> bool:
        return type(self).forward is not Term.forward

    def scope(self, model: Any) -> None:
        """Mark what trains on its account, whatever `SFOD.SCOPE` says."""
        self.requires_grad_(True)

    def predict(self, model: Any, predict: Predict, inputs: Sequence[Input]) -> Outputs:
        """The model's outputs in evaluation mode, given the function that would make them."""
        return predict(inputs)

    def finish(self, passes: Passes) -> None:
        """Called after the last step, with passes over the domain that the model is for."""


def layers_of(model: nn.Module) -> dict[str, Any]:
    """A model's layers by name."""
    return dict(getattr(model, "sfod_layers", {}))


def attach(
    cfg: CfgNode, model: Any, layers: Mapping[str, Mapping[str, Any]], fresh: bool = True
) -> None:
    """Add those of `layers` that the model lacks. Unless `fresh`, their weights are to follow."""
    adapter: Any = ADAPTERS[cfg.SFOD.DETECTOR]
    for name, arguments in layers.items():
        kind: Any = LAYERS[name]
        if name in layers_of(model):
            continue
        if adapter.task not in kind.tasks:
            raise SfodError(f"The layer '{name}' is for {' and '.join(kind.tasks)} only.")
        if not adapter.has_features:
            raise SfodError(f"The layer '{name}' {NO_FEATURES}")
        if not layers_of(model):
            model.sfod_layers, model.sfod_batch = nn.ModuleDict(), Batch()
            model.forward = partial(_predict, adapter, model)
        counts = {"domains": len(cfg.DATASETS.TRAIN), "clients": len(cfg.SFOD.TARGET)}
        named = inspect.signature(kind).parameters
        arguments = {key: count for key, count in counts.items() if key in named} | dict(arguments)
        arguments.pop("weight", None)
        layer = LAYERS.build(
            name,
            arguments,
            model=model,
            batch=model.sfod_batch,
            num_classes=adapter.num_classes(cfg),
            feature_dim=adapter.feature_dim(model),
            live=cfg.SFOD.NORM.BATCH_STATISTICS,
            fresh=fresh,
        )
        layer.arguments = arguments
        model.sfod_layers[name] = layer
        model.to(cfg.MODEL.DEVICE, memory_format=torch.channels_last).train(model.training)


def _predict(adapter: type[Pass], model: Any, inputs: Sequence[Input]) -> Outputs:
    def plain(inputs: Sequence[Input]) -> Outputs:
        images = [record["image"].to(device_of(model)) for record in inputs]
        adapter(model, images).announce()
        return type(model).forward(model, inputs)

    predict: Predict = plain
    for layer in layers_of(model).values():
        predict = partial(layer.predict, model, predict)
    return predict(inputs)
