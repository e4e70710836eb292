"""A config's weighted losses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sfod.errors import SfodError, nearest
from sfod.losses.needs import Need
from sfod.modeling.adapters.interface import NO_FEATURES
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LOSSES, enabled


def _reads_features(loss: Any, arguments: Mapping[str, Any]) -> bool:
    is_term = isinstance(loss, type) and issubclass(loss, Term)
    return not is_term or loss.reads_features(arguments)


class Objective(nn.Module):
    """Every entry takes two arguments besides its own: `weight`, and `background`, which shows
    a loss all K + 1 classes of a detector instead of foreground-only rows.

    Args:
        layers: name -> a layer of the model and its weight. Those with a loss join the others.
        has_features: whether the model gives rows and feature maps.

    Attributes:
        needs: what the losses need -> the name of one that needs it.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        layers: Mapping[str, tuple[Any, float]],
        detection: bool,
        num_classes: int,
        has_features: bool = True,
        **offered: Any,
    ) -> None:
        super().__init__()
        self.losses: dict[str, Any] = {}
        self.weights: dict[str, float] = {}
        self.foreground: set[str] = set()
        self.needs: dict[Need, str] = {}
        for name, arguments in enabled(config).items():
            weight, background = arguments.pop("weight", 1.0), arguments.pop("background", False)
            if not isinstance(weight, int | float):
                raise SfodError(f"SFOD.LOSSES.{name}.weight must be a number, not {weight!r}.")
            if weight == 0:
                continue
            if not has_features and _reads_features(LOSSES[name], arguments):
                raise SfodError(f"The loss '{name}' {NO_FEATURES}")
            classes = num_classes + (detection and background)
            self.losses[name] = LOSSES.build(name, arguments, num_classes=classes, **offered)
            self.weights[name] = weight
            self._add_needs(name, self.losses[name])
            if detection and not background and not isinstance(self.losses[name], Term):
                self.foreground.add(name)
        if self.foreground and num_classes == 1:
            raise SfodError(
                f"'{min(self.foreground)}' compares a detector's classes, and this one has only "
                f"one. Give the loss `background: true`, or choose another method."
            )
        self.stateful = nn.ModuleDict(
            {name: loss for name, loss in self.losses.items() if isinstance(loss, nn.Module)}
        )
        for name, (layer, weight) in layers.items():
            self._add_needs(name, layer)
            if layer.has_loss and weight:
                self.losses[name], self.weights[name] = layer, weight

    def _add_needs(self, name: str, component: Any) -> None:
        for need in getattr(component, "needs", ()):
            if need not in list(Need):
                raise SfodError(f"'{name}' has the unknown need '{need}'. {nearest(need, Need)}")
            self.needs[Need(need)] = name

    def forward(self, step: Step) -> dict[str, Tensor]:
        losses = {}
        for name, loss in self.losses.items():
            if isinstance(loss, Term):
                value = loss(step)
            else:
                labeled = {Need.LABELS, Need.DOMAINS} & set(getattr(loss, "needs", ()))
                rows = step.source_rows if labeled else step.rows
                with torch.autocast(rows.logits.device.type, enabled=False):
                    try:
                        value = loss(rows.foreground() if name in self.foreground else rows)
                    except ValueError as error:
                        raise SfodError(f"The loss '{name}': {error}") from error
            parts = value if isinstance(value, dict) else {"": value}
            for part, tensor in parts.items():
                losses[f"loss_{name}_{part}".rstrip("_")] = self.weights[name] * tensor
        return losses
