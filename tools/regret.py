#!/usr/bin/env python
"""Measure what the guard's choice loses against the best model by labels.

    tools/regret.py generated DEMO
    tools/regret.py real BENCHMARK

DEMO is the folder of a finished `sfod demo`, whose source detector is adapted to six shifts of the
generated scenes. The benchmark's detector is adapted to fog and night, with the default teachers.
Each shift is run at the default recipe's rate and at one meant to harm it or make it collapse.
The candidates are the source model, the start of training, and the model at each check. Runs are
kept in output/regret.
"""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import cv2
import numpy as np
from experiments import CLASSES, SHIFTS, model_files, steady_ap50

from sfod.api.inputs import open_model
from sfod.api.teacher_option import teacher_settings
from sfod.checkpoint.resume import RESUME_FILE
from sfod.checkpoint.serialization import read_file
from sfod.checkpoint.weights import load_model, read_weights
from sfod.demo import CONFIGS
from sfod.demo.scenes import write_cityscapes
from sfod.engine.inference import score
from sfod.engine.run import MODEL_FILE, fit
from sfod.engine.runtime import keep_freed_memory
from sfod.methods import open_domains
from sfod.methods.domains import open_labels
from sfod.methods.guard import CHECKS
from sfod.solver.schedule import count_steps

OUTPUT = Path("output/regret")
_random = np.random.default_rng(0)
GENERATED: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {  # and the harmful rate
    "none": (lambda x: x, 50),
    "blur": (lambda x: cv2.GaussianBlur(x, (0, 0), 4.5), 20),
    "dark": (lambda x: 50 * (x / 255) ** 2.5 + _random.normal(0, 4, x.shape), 100),
    "noise": (lambda x: x + _random.normal(0, 110, x.shape), 50),
    "tint": (lambda x: x[..., [1, 0, 2]] * [0.5, 0.8, 1.2], 20),
    "glare": (lambda x: x * np.linspace(0.15, 3, x.shape[1])[:, None], 100),
}


@dataclass
class Shift:
    """A detector, the `settings` that adapt it to a target, and how it is scored there."""

    name: str
    config: Path
    settings: list[Any]
    val: str
    metric: Callable[[dict[str, Any]], float]
    harmful_factor: int


def generated_shifts(demo: Path) -> Iterator[Shift]:
    """Each of `GENERATED`, whose images are written on first use."""
    counts = {"train": 200, "val": 100}
    for name, (change, harmful) in GENERATED.items():
        root = OUTPUT / name / "data"
        if not root.exists():
            for split, count in counts.items():
                write_cityscapes(root, split, count, seed=9)
            for path in sorted((root / "leftImg8bit").rglob("*.png")):
                pixels = change(np.asarray(cv2.imread(str(path))))
                cv2.imwrite(str(path), pixels.clip(0, 255).astype(np.uint8))
        settings = ["SFOD.DATASETS", {f"cityscapes_{x}": {"root": str(root)} for x in counts}]
        settings += ["SFOD.TARGET", "cityscapes_train"]
        settings += ["MODEL.WEIGHTS", str(demo / "source" / MODEL_FILE)]
        config = CONFIGS / "detector.yaml"
        yield Shift(name, config, settings, "cityscapes_val", lambda x: x["AP50"], harmful)


def real_shifts(benchmark: Path) -> Iterator[Shift]:
    """The benchmark's fog and night, scored on half of the val frames."""
    os.environ["DETECTRON2_DATASETS"] = str(benchmark / "data")
    config, weights = model_files(benchmark / "models")
    for name in ("fog", "night"):
        target, val = SHIFTS[name]
        settings = ["SFOD.CLASSES", CLASSES, "SFOD.TARGET", [target], "MODEL.WEIGHTS", str(weights)]
        settings += teacher_settings(None, "default", [])
        yield Shift(name, config, settings, f"{val}[:50%]", steady_ap50, 10)


def study(shift: Shift, factor: int) -> list[float]:
    """AP50 of the source model, the start, the best candidate, the shipped and the last."""
    cfg, weights, classes = open_model(shift.config, "default", shift.settings)
    labels = open_labels(cfg, shift.val, classes)

    def ap50(path: Path | str) -> float:
        return shift.metric(score(cfg, load_model(cfg, read_weights(str(path))), labels, "Scoring"))

    def run(name: str, steps: int, *overrides: object) -> Path:
        output = OUTPUT / shift.name / name
        schedule = ["SOLVER.MAX_ITER", steps, "SOLVER.BASE_LR", cfg.SOLVER.BASE_LR * factor]
        pairs = [*shift.settings, *schedule, "OUTPUT_DIR", str(output), *overrides]
        own = open_model(shift.config, "default", pairs)[0]
        if not (output / MODEL_FILE).exists():
            fit(own, weights, classes, open_domains(own, classes), resume=True)
        return output

    steps = count_steps(cfg, len(open_domains(cfg, classes).deployed))
    guarded = run(f"guarded{factor}", steps, "SFOD.KEEP_PERIOD", steps // CHECKS)
    guard = read_file(guarded / RESUME_FILE)["guard"]["candidates"]
    files = [
        run(f"start{factor}", 0, "SFOD.GUARD", False) / MODEL_FILE,
        *sorted(guarded.glob("model_0*")),
        guarded / RESUME_FILE,
    ]
    own, candidates = ap50(weights.origin), [ap50(path) for path in files]
    last = candidates[-1]
    if guard["collapses"]:  # the guard changed the run, so its end is not the unguarded end
        last = ap50(run(f"unguarded{factor}", steps, "SFOD.GUARD", False) / MODEL_FILE)
    return [own, candidates[0], max(own, last, *candidates), ap50(guarded / MODEL_FILE), last]


def main() -> None:
    kind, folder = sys.argv[1:]
    shifts = {"generated": generated_shifts, "real": real_shifts}[kind](Path(folder))
    keep_freed_memory()
    print("| Shift | Rate | Source | Start | Best | Shipped | Last |\n" + "|---" * 7 + "|")
    rows = []
    for shift in shifts:
        for factor in (1, shift.harmful_factor):
            rows.append(study(shift, factor))
            figures = " | ".join(f"{x:.1f}" for x in rows[-1])
            print(f"| {shift.name} | {factor}× | {figures} |", flush=True)
    for name, column in {"shipped": 3, "last": 4}.items():
        regrets = [row[2] - row[column] for row in rows]
        print(f"Regret of the {name} model: mean {mean(regrets):.2f}, worst {max(regrets):.2f}.")


if __name__ == "__main__":
    main()
