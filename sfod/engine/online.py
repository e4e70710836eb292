"""Adapting while predicting, over a stream of batches."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from torch.nn.modules.batchnorm import _BatchNorm

from sfod.checkpoint.weights import Weights, load_model, read_weights
from sfod.config import adaptation_config
from sfod.config.checks import MIN_SCORE, check_online
from sfod.config.merge import parse_pairs
from sfod.data.loader import Input
from sfod.engine.updater import Updater
from sfod.errors import SfodError
from sfod.methods import Domains, build_method
from sfod.modeling import Learner


class Online:
    """Predicts each batch, and then takes one step on it at the recipe's full rate, as TENT does.
    With `SFOD.ONLINE_STEPS` it steps first, as TTT does.

    Args:
        reset_every: go back to the source model after this many batches; 0 for never.
        weights: by default those of `MODEL.WEIGHTS`.
    """

    def __init__(self, cfg: CfgNode, reset_every: int = 0, weights: Weights | None = None) -> None:
        cfg = cfg.clone()
        cfg.merge_from_list(["SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", "SOLVER.STEPS", ()])
        cfg.merge_from_list(
            ["SOLVER.WARMUP_ITERS", 0, "SFOD.ACCUMULATE", 1, "SFOD.TARGET", ["stream"]]
        )
        # Pseudo-labels need the low scores too, so a display threshold is applied afterwards.
        head = cfg.MODEL.RETINANET if cfg.SFOD.DETECTOR == "RetinaNet" else cfg.MODEL.ROI_HEADS
        self._threshold = head.SCORE_THRESH_TEST
        cfg.defrost()
        head.SCORE_THRESH_TEST = min(self._threshold, MIN_SCORE)
        self.batch_size, self.reset_every = cfg.SOLVER.IMS_PER_BATCH, reset_every
        self.model = Learner(cfg, load_model(cfg, weights or read_weights(cfg.MODEL.WEIGHTS))).to(
            cfg.MODEL.DEVICE
        )
        losses = self.model.objective.losses.values()
        needs_data_set = any(
            getattr(loss, "refresh_period", 0) or hasattr(loss, "fit") for loss in losses
        )
        if (
            needs_data_set
            or not losses
            or (cfg.SFOD.NORM.BLEND > 0 and not cfg.SFOD.NORM.BATCH_STATISTICS)
        ):
            raise SfodError(
                f"'{cfg.SFOD.RECIPE}' needs all its images beforehand. Try tent online."
            )
        self._updater = Updater(cfg, self.model, build_method(cfg, Domains(None, None)))
        self._start = copy.deepcopy(self._updater.state_dict())
        self.steps, self._steps_first = 0, cfg.SFOD.ONLINE_STEPS

    @classmethod
    def from_file(
        cls,
        config_file: str | Path,
        weights: str | Path,
        method: str = "tent",
        overrides: Sequence[Any] = (),
        reset_every: int = 0,
    ) -> "Online":
        """From a model's own config, as `sfod.adapt` takes it."""
        pairs = ["MODEL.WEIGHTS", str(weights), *overrides]
        cfg, _ = adaptation_config(config_file, method, pairs, for_display=True)
        check_online(cfg, parse_pairs(pairs))
        return cls(cfg, reset_every)

    def reset(self) -> None:
        """Go back to the source model and a fresh optimiser."""
        self._updater.load_state_dict(copy.deepcopy(self._start))
        self.steps = 0

    def __call__(self, inputs: list[Input]) -> list[dict[str, Any]]:
        """detectron2's outputs for `inputs`."""
        if self.reset_every and self.steps == self.reset_every:
            self.reset()
        for index in range(self._steps_first):
            self._step(inputs, self.steps * self._steps_first + index)
        model = self.model.train()
        live = [m for m in model.student.modules() if isinstance(m, _BatchNorm) and m.training]
        model.eval()
        for layer in live:
            layer.train()
        with torch.no_grad():
            predicted = model(inputs)
        if not self._steps_first:
            self._step(inputs, self.steps)
        self.steps += 1
        for output in predicted:
            if (found := output.get("instances")) is not None:
                output["instances"] = found[found.scores > self._threshold]
        return predicted

    def _step(self, inputs: list[Input], number: int) -> None:
        self.model.train()
        unlabeled = [
            {"image": record["image"], "index": record.get("index", -1)} for record in inputs
        ]
        with torch.enable_grad(), EventStorage(number):
            self._updater([unlabeled], number)
