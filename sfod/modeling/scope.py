"""Which of a model's parameters train."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from sfod.errors import SfodError
from sfod.modeling.adapters.parts import (
    CLASS_SCORES,
    STAGES,
    backbone_of,
    class_score_parameters,
    stage_parameters,
    stages,
)
from sfod.modeling.norms.batch_norm import NORM_LAYERS


def apply_scope(
    model: nn.Module, scope: str, frozen: list[str], layers: Sequence[Any] = ()
) -> list[nn.Parameter]:
    """Leave only the scope's parameters trainable, and return the norm layers' among them.

    "all" and "backbone" respect what the model's own config freezes.
    """
    names = [name for name, _ in model.named_parameters()]
    still = {p for name in frozen if name in stages(model) for p in stage_parameters(model, name)}
    if CLASS_SCORES in frozen:
        still.update(class_score_parameters(model))
    for prefix in frozen:
        if prefix not in (*STAGES, CLASS_SCORES) and not any(x.startswith(prefix) for x in names):
            tops = ", ".join(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
            raise SfodError(f"SFOD.FROZEN names '{prefix}', but parameters start with: {tops}.")
    norms = {p for m in model.modules() if isinstance(m, NORM_LAYERS) for p in m.parameters(False)}
    in_backbone = set(backbone_of(model).parameters())
    for name, parameter in model.named_parameters():
        inside = {
            "all": parameter.requires_grad,
            "backbone": parameter.requires_grad and parameter in in_backbone,
            "norm": parameter in norms,
            "none": False,
        }
        barred = parameter in still or name.startswith(tuple(frozen))
        parameter.requires_grad_(inside[scope] and not barred)
    for layer in layers:
        layer.scope(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SfodError(f"With SFOD.SCOPE '{scope}', this model has no parameter to train.")
    return [p for p in model.parameters() if p in norms and p.requires_grad]
