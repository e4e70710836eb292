"""What the commands do, as functions."""

from sfod.api.scoring import evaluate, predict
from sfod.api.training import adapt, train

__all__ = ["adapt", "evaluate", "predict", "train"]
