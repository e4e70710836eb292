"""A benchmark's runs. Each is trained and scored once, and found again on disk."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.checkpoint.class_names import class_names
from sfod.checkpoint.weights import inherit_pixel_range, load_model, read_weights
from sfod.config import training_config
from sfod.engine import runtime
from sfod.engine.inference import score
from sfod.engine.run import MODEL_FILE, check_output, fit
from sfod.errors import SfodError
from sfod.evaluation import SCORERS
from sfod.files import read_json, write_text
from sfod.methods import open_domains
from sfod.methods.domains import open_labels
from sfod.progress import console
from sfod.registry import enabled
from sfod.solver.schedule import count_steps

UNADAPTED = "source"


@dataclass
class Run:
    """A finished run: its models in the order of training, and the seconds that they cost."""

    models: list[str]
    seconds: float


class Benchmark:
    """One config's model, weights and data, under any method.

    Args:
        checkpoints: how many models each run leaves to choose among.
    """

    def __init__(
        self,
        config_file: str | Path | CfgNode,
        overrides: Sequence[Any],
        folder: Path,
        checkpoints: int,
    ) -> None:
        self.config_file, self.overrides = config_file, overrides
        self.folder, self.checkpoints = folder, checkpoints
        self.cfg = self.config("")
        if len(self.cfg.DATASETS.TEST) != 1:
            raise SfodError("A comparison is scored on one data set. Name it in DATASETS.TEST.")
        runtime.start(self.cfg)
        weights = read_weights(self.cfg.MODEL.WEIGHTS)
        self.trained = weights.trained
        inherit_pixel_range(self.cfg, weights)
        self.classes = class_names(self.cfg, weights, self.cfg.DATASETS.TRAIN, required=True)
        test = open_labels(self.cfg, self.cfg.DATASETS.TEST[0], self.classes)
        self.metric = SCORERS[test.dataset.task].metrics[0]

    def config(self, method: str, *pairs: Any) -> CfgNode:
        """The benchmark's config under a recipe. Unless the benchmark sets `SFOD.GUARD`, only the
        default method is guarded, so that every other one's result is its last model."""
        overrides = [*self.overrides, "SFOD.RECIPE", method, *pairs]
        guarded = "guarded" in enabled(training_config(self.config_file, overrides).SFOD.METHOD)
        return training_config(self.config_file, overrides, defaults=["SFOD.GUARD", guarded])

    def run(self, method: str, seed: int, trial: int, sources: Sequence[str]) -> Run:
        """Train `method` after whatever it starts from. Trials after 0 draw another rate."""
        if method == UNADAPTED:
            given = Run([self.cfg.MODEL.WEIGHTS], 0.0)
            start = given if self.trained else self.run("erm", seed, 0, sources)
            return Run(start.models[-1:], start.seconds)
        uses = self.config(method).SFOD.DATA
        data = [
            "DATASETS.TRAIN",
            list(sources) if uses else [],
            *["SFOD.TARGET", []] * (uses == "source"),
        ]
        cfg = self.config(method, "SEED", seed, *data)
        start = Run([cfg.MODEL.WEIGHTS], 0.0)
        if cfg.SFOD.PREPARATION or not cfg.SFOD.DATA:
            start = self.run(cfg.SFOD.PREPARATION or UNADAPTED, seed, 0, sources)
        cfg.MODEL.WEIGHTS = start.models[-1]
        cfg.SFOD.PIXEL_RANGE = self.cfg.SFOD.PIXEL_RANGE
        if trial:
            cfg.SOLVER.BASE_LR *= 10 ** float(
                np.random.default_rng([seed, trial]).uniform(-0.5, 0.5)
            )
        # The settings name the folder, so that no run is ever taken for one with others.
        name = f"seed{seed}-{_digest(cfg.dump(), self.checkpoints, self._stamp(cfg.MODEL.WEIGHTS))}"
        folder = self.folder / "runs" / Path(method).stem / name
        cfg.OUTPUT_DIR = str(folder)
        seconds = self._remembered(folder / "seconds.json", lambda: self._train(cfg))
        models = [*sorted(folder.glob("model_[0-9]*.pth")), folder / MODEL_FILE]
        return Run([str(path) for path in models], start.seconds + seconds)

    def _train(self, cfg: CfgNode) -> float:
        console.print(f"{cfg.SFOD.RECIPE}, seed {cfg.SEED}: {cfg.OUTPUT_DIR}")
        started = time.perf_counter()
        check_output(cfg, resume=True)
        domains = open_domains(cfg, self.classes)
        cfg.SFOD.KEEP_PERIOD = -(-count_steps(cfg, len(domains.deployed)) // self.checkpoints)
        fit(cfg, read_weights(cfg.MODEL.WEIGHTS), self.classes, domains, resume=True)
        return time.perf_counter() - started

    def score(self, model: str, dataset: str, split: str = "val") -> float:
        """A model's main figure on a labelled data set."""

        def figures() -> dict[str, Any]:
            labels = open_labels(self.cfg, dataset, self.classes, split)
            return score(self.cfg, load_model(self.cfg, read_weights(model)), labels, "Scoring")

        found = self.remembered([model], f"{dataset} {split}", figures)
        self.metric = "h_score" if "h_score" in found else self.metric
        return found[self.metric]

    def remembered(self, models: Sequence[str], question: str, answer: Callable[[], Any]) -> Any:
        """`answer()`, worked out once for these models and settings."""
        key = _digest(self.cfg.dump(), question, *map(self._stamp, models))
        return self._remembered(self.folder / "scores" / f"{key}.json", answer)

    @staticmethod
    def _stamp(weights: str) -> str:
        path = Path(weights).expanduser()
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else weights

    @staticmethod
    def _remembered(path: Path, answer: Callable[[], Any]) -> Any:
        if all(comm.all_gather(path.exists())):
            return read_json(path)
        value = answer()
        if comm.is_main_process():
            write_text(path, json.dumps(value))
        comm.synchronize()
        return value


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
