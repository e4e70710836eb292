"""What the commands do, as functions."""

from sfod.api.comparing import compare
from sfod.api.exporting import export
from sfod.api.own_trainer import build_train_loader
from sfod.api.predicting import predict
from sfod.api.scoring import evaluate
from sfod.api.suggesting import suggest
from sfod.api.training import adapt, train

__all__ = [
    "adapt",
    "build_train_loader",
    "compare",
    "evaluate",
    "export",
    "predict",
    "suggest",
    "train",
]
