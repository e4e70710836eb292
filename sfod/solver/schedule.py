"""The length of a run, and its learning rate by the schedulers that detectron2 uses."""

import math

from detectron2.config import CfgNode
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler, MultiStepParamScheduler

_MIN_SHOWN = 400  # images, with repeats


def count_steps(cfg: CfgNode, images: int) -> int:
    """`SOLVER.MAX_ITER`, or fewer if `SFOD.EPOCHS` passes over so many `images` take fewer."""
    if not cfg.SFOD.EPOCHS:
        return cfg.SOLVER.MAX_ITER
    shown = max(cfg.SFOD.EPOCHS * images, _MIN_SHOWN)
    return min(math.ceil(shown / cfg.SOLVER.IMS_PER_BATCH), cfg.SOLVER.MAX_ITER)


def lr_multiplier(solver: CfgNode, step: int) -> float:
    """The fraction of its base learning rate that each optimiser has at `step`.

    It is detectron2's, except that the warm-up takes at most half of the run.
    """
    length = max(solver.MAX_ITER, 1)
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        decay = CosineParamScheduler(1, 0)
    else:
        milestones = sorted({milestone for milestone in solver.STEPS if 0 < milestone < length})
        passed = [sum(x <= start for x in solver.STEPS) for start in (0, *milestones)]
        values = [solver.GAMMA**count for count in passed]
        decay = MultiStepParamScheduler(values, num_updates=length, milestones=milestones)
    warmup = min(solver.WARMUP_ITERS, length // 2) / length
    schedule = WarmupParamScheduler(decay, solver.WARMUP_FACTOR, warmup, solver.WARMUP_METHOD)
    return schedule(min(step / length, 1))
