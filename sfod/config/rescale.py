"""Values that follow the batch size and the length of the schedule."""

import logging
from collections.abc import Callable
from typing import Any

from detectron2.config import CfgNode

from sfod.config.merge import lookup, merge, parse_pairs
from sfod.config.yaml_files import Settings

logger = logging.getLogger(__name__)

# What `SFOD.STRETCH` makes of a value, in a run that is n times as long.
STRETCH: dict[str, Callable[[float, float], float]] = {
    "SOLVER.BASE_LR": lambda rate, n: rate / n**0.5,
    "SFOD.EMA": lambda ema, n: ema ** (1 / n),
}


def rescale(cfg: CfgNode, groups: list[list[Settings]]) -> None:
    """Rescale the rate, schedule and EMA that were written for another batch size or, with
    `SFOD.STRETCH`, for a shorter run.

    A value belongs to the batch size and length in force in the file that gave it. The command
    line is one group, so whatever it gives stays as given.
    """
    power = 1 if cfg.SFOD.OPTIMIZER == "sgd" else 0.5
    # Of a value, for batches k times as large and a run that shows n times the images.
    rules: dict[str, Callable[[Any, float, float], Any]] = {
        "SOLVER.BASE_LR": lambda v, k, n: STRETCH["SOLVER.BASE_LR"](v * k**power, n),
        "SOLVER.MAX_ITER": lambda v, k, n: max(round(v / k), min(v, 1)),
        "SOLVER.WARMUP_ITERS": lambda v, k, n: round(v / k),
        "SOLVER.STEPS": lambda v, k, n: tuple(round(step / k) for step in v),
        "SFOD.EMA": lambda v, k, n: STRETCH["SFOD.EMA"](v**k, n),
    }
    written_for: dict[str, tuple[int, int]] = {}
    batch = shown = 0
    follows_images = False
    for group in groups:
        given = {
            k: v for k in rules for settings in group if (v := lookup(settings, k)) is not None
        }
        for settings in group:
            batch = int(lookup(settings, "SOLVER.IMS_PER_BATCH") or batch)
        if "SOLVER.MAX_ITER" in given:
            shown = int(given["SOLVER.MAX_ITER"]) * batch
            follows_images = False
        if any(lookup(settings, "SFOD.EPOCHS") is not None for settings in group):
            follows_images = True
        written_for.update(dict.fromkeys(given, (batch, shown)))
    if not follows_images:  # a number of steps that is given last is obeyed
        cfg.SFOD.EPOCHS = 0.0
    for key, (size, length) in written_for.items():
        stretch = max(shown / length, 1) if cfg.SFOD.STRETCH and length else 1
        before = lookup(cfg, key)
        if size and (value := rules[key](before, batch / size, stretch)) != before:
            merge(cfg, parse_pairs([key, value])[0])
            logger.info("%s is %s for this batch size and schedule, not %s.", key, value, before)
