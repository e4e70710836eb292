"""What the commands do, as functions."""

from sfod.api.comparing import compare
from sfod.api.own_trainer import build_train_loader
from sfod.api.scoring import evaluate, predict
from sfod.api.suggesting import suggest
from sfod.api.training import adapt, train

__all__ = ["adapt", "build_train_loader", "compare", "evaluate", "predict", "suggest", "train"]
