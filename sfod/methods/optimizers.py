"""The parameter scope, and the optimisers over it."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.optim import Optimizer

from sfod.config import shipped_value
from sfod.errors import SfodError
from sfod.modeling import Layer, Learner
from sfod.modeling.norms import NORM_LAYERS
from sfod.modeling.places import STAGES, stage_parameters, stages


def apply_scope(
    model: nn.Module, scope: str, frozen: list[str], layers: Sequence[Layer] = ()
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


def _check_frozen_stages(cfg: CfgNode, model: Learner) -> None:
    """A shipped recipe may freeze a stage that some backbones lack. A user may not."""
    present, shipped = stages(model.student), shipped_value(cfg, "SFOD.FROZEN") or ()
    for name in cfg.SFOD.FROZEN:
        if name in STAGES and name not in (*present, *shipped):
            raise SfodError(
                f"SFOD.FROZEN names '{name}', but the backbone's stages are: "
                f"{', '.join(present) or 'none'}. Give the start of its parameters' names."
            )


def build_optimizers(cfg: CfgNode, model: Learner) -> list[Optimizer]:
    """One for the student, which takes what sfod has added to it unless `SFOD.LOSS_LR` is set."""
    solver = cfg.SOLVER
    _check_frozen_stages(cfg, model)
    scoped_norms = apply_scope(model.student, cfg.SFOD.SCOPE, cfg.SFOD.FROZEN, model.layers)
    student = {p for name, p in model.student.named_parameters() if "sfod_layers." not in name}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    apart = [p for p in trainable if p not in student and cfg.SFOD.LOSS_LR > 0]
    norms, others = {p for p in scoped_norms if p in student}, set(trainable) - set(apart)
    biases = {p for name, p in model.named_parameters() if name.endswith(".bias")}
    # As in detectron2, a bias has its own rate and decay, even in a norm layer.
    by_settings: dict[tuple[float, float], list[nn.Parameter]] = {(1, solver.WEIGHT_DECAY): []}
    for parameter in (p for p in trainable if p in others):
        factor = solver.BIAS_LR_FACTOR if parameter in biases else 1
        decay = (solver.WEIGHT_DECAY_NORM or 0.0) if parameter in norms else solver.WEIGHT_DECAY
        if parameter in biases and solver.WEIGHT_DECAY_BIAS is not None:
            decay = solver.WEIGHT_DECAY_BIAS
        by_settings.setdefault((factor, decay), []).append(parameter)
    groups = [
        {"params": parameters, "lr": factor * solver.BASE_LR, "weight_decay": decay}
        for (factor, decay), parameters in by_settings.items()
    ]
    main: Optimizer
    if cfg.SFOD.OPTIMIZER == "adamw":
        main = torch.optim.AdamW(groups, solver.BASE_LR, fused=True)
    else:
        main = torch.optim.SGD(
            groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True
        )
    if not apart:
        return [main]
    return [main, torch.optim.Adam(apart, cfg.SFOD.LOSS_LR, betas=(0.5, 0.999), fused=True)]
