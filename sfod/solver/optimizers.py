"""The parameter scope, and the optimisers over it."""

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.optim import Optimizer

from sfod.config import shipped_value
from sfod.errors import SfodError
from sfod.modeling import Learner
from sfod.modeling.adapters.parts import (
    CLASS_SCORES,
    STAGES,
    class_score_parameters,
    stage_parameters,
    stages,
)
from sfod.modeling.scope import apply_scope


def _check_parts(cfg: CfgNode, model: Learner) -> None:
    """A shipped recipe may name a part that some models lack. A user may not."""
    present = stages(model.student)
    known = f"the backbone's stages are: {', '.join(present) or 'none'}"
    advice = "Give the start of its parameters' names."
    for name in cfg.SFOD.FROZEN:
        if name in (shipped_value(cfg, "SFOD.FROZEN") or ()):
            continue
        if name in STAGES and name not in present:
            raise SfodError(f"SFOD.FROZEN names '{name}', but {known}. {advice}")
        if name == CLASS_SCORES and not class_score_parameters(model.student):
            raise SfodError(f"SFOD.FROZEN names '{name}', but no such layer is known. {advice}")
    shipped = shipped_value(cfg, "SFOD.LR_FACTORS") or {}
    for name, factor in cfg.SFOD.LR_FACTORS.items():
        if name not in present and factor not in (1, shipped.get(name)):
            raise SfodError(f"SFOD.LR_FACTORS names '{name}', but {known}.")


def build_optimizers(cfg: CfgNode, model: Learner) -> list[Optimizer]:
    """One for the student, which takes what sfod has added to it unless `SFOD.LOSS_LR` is set."""
    solver = cfg.SOLVER
    _check_parts(cfg, model)
    scoped_norms = apply_scope(model.student, cfg.SFOD.SCOPE, cfg.SFOD.FROZEN, model.layers)
    student = {p for name, p in model.student.named_parameters() if "sfod_layers." not in name}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    apart = [p for p in trainable if p not in student and cfg.SFOD.LOSS_LR > 0]
    norms, others = {p for p in scoped_norms if p in student}, set(trainable) - set(apart)
    biases = {p for name, p in model.named_parameters() if name.endswith(".bias")}
    stage_factors = {
        parameter: factor
        for name, factor in cfg.SFOD.LR_FACTORS.items()
        if name in stages(model.student)
        for parameter in stage_parameters(model.student, name)
    }
    # As in detectron2, a bias has its own rate and decay, even in a norm layer.
    by_settings: dict[tuple[float, float], list[nn.Parameter]] = {(1, solver.WEIGHT_DECAY): []}
    for parameter in (p for p in trainable if p in others):
        factor = solver.BIAS_LR_FACTOR if parameter in biases else 1
        factor *= stage_factors.get(parameter, 1)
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
