#!/usr/bin/env python
"""Measure what the guard's choice loses against the best model by labels.

    tools/regret.py DEMO OUTPUT

DEMO is the folder of a finished `sfod demo`. Its source detector is adapted to six shifts of the
generated scenes, at the default recipe's rate and at one meant to harm it or make it collapse.
The candidates are the source model, the start of training, and the model at each check.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import cv2
import numpy as np

from sfod.api.inputs import open_model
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

_random = np.random.default_rng(0)
SHIFTS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], int]] = {  # and the harmful rate
    "none": (lambda x: x, 50),
    "blur": (lambda x: cv2.GaussianBlur(x, (0, 0), 4.5), 20),
    "dark": (lambda x: 50 * (x / 255) ** 2.5 + _random.normal(0, 4, x.shape), 100),
    "noise": (lambda x: x + _random.normal(0, 110, x.shape), 50),
    "tint": (lambda x: x[..., [1, 0, 2]] * [0.5, 0.8, 1.2], 20),
    "glare": (lambda x: x * np.linspace(0.15, 3, x.shape[1])[:, None], 100),
}


def study(source: Path, folder: Path, shift: str, factor: int) -> list[float]:
    """AP50 of the source model, the start, the best candidate, the shipped and the last."""
    root, names = folder / shift / "data", {"train": 200, "val": 100}
    if not root.exists():
        for split, count in names.items():
            write_cityscapes(root, split, count, seed=9)
        for path in sorted((root / "leftImg8bit").rglob("*.png")):
            pixels = SHIFTS[shift][0](np.asarray(cv2.imread(str(path))))
            cv2.imwrite(str(path), pixels.clip(0, 255).astype(np.uint8))
    settings = ["SFOD.DATASETS", {f"cityscapes_{split}": {"root": str(root)} for split in names}]
    settings += ["SFOD.TARGET", "cityscapes_train", "MODEL.WEIGHTS", str(source)]
    cfg, weights, classes = open_model(CONFIGS / "detector.yaml", "default", settings)
    labels = open_labels(cfg, "cityscapes_val", classes)

    def ap50(path: Path) -> float:
        return score(cfg, load_model(cfg, read_weights(str(path))), labels, "Scoring")["AP50"]

    def run(name: str, steps: int, *overrides: object) -> Path:
        output = folder / shift / name
        schedule = ["SOLVER.MAX_ITER", steps, "SOLVER.BASE_LR", cfg.SOLVER.BASE_LR * factor]
        pairs = [*settings, *schedule, "OUTPUT_DIR", str(output), *overrides]
        own = open_model(CONFIGS / "detector.yaml", "default", pairs)[0]
        if not (output / MODEL_FILE).exists():
            fit(own, weights, classes, open_domains(own, classes), resume=True)
        return output

    steps = count_steps(cfg, names["train"])
    guarded = run(f"guarded{factor}", steps, "SFOD.KEEP_PERIOD", steps // CHECKS)
    guard = read_file(guarded / RESUME_FILE)["guard"]["candidates"]
    files = [
        run("start", 0, "SFOD.GUARD", False) / MODEL_FILE,
        *sorted(guarded.glob("model_0*")),
        guarded / RESUME_FILE,
    ]
    own, candidates = ap50(source), [ap50(path) for path in files]
    last = candidates[-1]
    if guard["collapses"]:  # the guard changed the run, so its end is not the unguarded end
        last = ap50(run(f"unguarded{factor}", steps, "SFOD.GUARD", False) / MODEL_FILE)
    return [own, candidates[0], max(own, last, *candidates), ap50(guarded / MODEL_FILE), last]


def main() -> None:
    demo, folder = map(Path, sys.argv[1:])
    keep_freed_memory()
    print("| Shift | Rate | Source | Start | Best | Shipped | Last |\n" + "|---" * 7 + "|")
    rows = []
    for shift, (_, harmful) in SHIFTS.items():
        for factor in (1, harmful):
            rows.append(study(demo / "source" / MODEL_FILE, folder, shift, factor))
            print(
                f"| {shift} | {factor}× | {' | '.join(f'{x:.1f}' for x in rows[-1])} |", flush=True
            )
    for name, column in {"shipped": 3, "last": 4}.items():
        regrets = [row[2] - row[column] for row in rows]
        print(f"Regret of the {name} model: mean {mean(regrets):.2f}, worst {max(regrets):.2f}.")


if __name__ == "__main__":
    main()
