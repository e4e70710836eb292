"""The learning-rate schedule."""

import math
from bisect import bisect_right

from detectron2.config import CfgNode


def rate_factor(solver: CfgNode, step: int) -> float:
    """The fraction of its base learning rate that each optimiser has at `step`."""
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        factor = (1 + math.cos(math.pi * min(step / max(solver.MAX_ITER, 1), 1))) / 2
    else:
        factor = solver.GAMMA ** bisect_right(sorted(solver.STEPS), step)
    warmup = min(solver.WARMUP_ITERS, solver.MAX_ITER // 2)
    if step >= warmup:
        return factor
    progress = (step + 1) / warmup if solver.WARMUP_METHOD == "linear" else 0
    return factor * (solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * progress)
