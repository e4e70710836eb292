"""A backbone's stages, by names that hold for detectron2's ResNets and timm's, and what trains."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from sfod.errors import SfodError
from sfod.modeling.norms.batch_norm import NORM_LAYERS

# detectron2's names, and timm's.
STAGES = {"stem": "maxpool", "res2": "layer1", "res3": "layer2", "res4": "layer3", "res5": "layer4"}


def trunk(model: Any) -> nn.Module:
    """The backbone, without a feature pyramid."""
    return getattr(model.backbone, "bottom_up", model.backbone)


def stages(model: Any) -> dict[str, nn.Module]:
    """Those of stem and res2 to res5 that the backbone has."""
    children = dict(trunk(model).named_children())
    found = {name: children.get(name, children.get(other)) for name, other in STAGES.items()}
    return {name: module for name, module in found.items() if module is not None}


def stage_parameters(model: Any, name: str) -> list[nn.Parameter]:
    """The parameters of one of `stages`. timm's stem is several modules, ending in the pooling."""
    modules, children = [stages(model)[name]], list(trunk(model).children())
    if name == "stem":
        modules = children[: children.index(modules[0]) + 1]
    return [parameter for module in modules for parameter in module.parameters()]


def apply_scope(
    model: nn.Module, scope: str, frozen: list[str], layers: Sequence[Any] = ()
) -> list[nn.Parameter]:
    """Leave only the scope's parameters trainable, and return the norm layers' among them.

    "all" and "backbone" respect what the model's own config freezes.
    """
    names = [name for name, _ in model.named_parameters()]
    still = {p for name in frozen if name in stages(model) for p in stage_parameters(model, name)}
    for prefix in frozen:
        if prefix not in STAGES and not any(name.startswith(prefix) for name in names):
            tops = ", ".join(dict.fromkeys(".".join(name.split(".")[:2]) for name in names))
            raise SfodError(f"SFOD.FROZEN names '{prefix}', but parameters start with: {tops}.")
    norms = {p for m in model.modules() if isinstance(m, NORM_LAYERS) for p in m.parameters(False)}
    for name, parameter in model.named_parameters():
        inside = {
            "all": parameter.requires_grad,
            "backbone": parameter.requires_grad and name.startswith("backbone."),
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
