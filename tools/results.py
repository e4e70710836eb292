#!/usr/bin/env python
"""Run the experiments of docs/results.md, and print its tables from what they recorded.

    tools/results.py BENCHMARK [PATTERN ...]

BENCHMARK is the folder with `data/` and `models/`. Experiments whose names match a pattern, such as
'fog/*', are run unless they have a result already. Run it from the repository's root.
"""

import argparse
import os
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import sfod
from sfod.engine.runtime import keep_freed_memory
from sfod.report.results import read_results

OUTPUT = Path("output/results")
CLASSES = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]
SHIFTS = {  # unlabelled images, labelled val
    "day": ("bdd100k_daytime_train", "bdd100k_daytime_val"),
    "fog": ("bdd100k_fog/images/100k/train", "bdd100k_fog/images/100k/val"),
    "night": ("bdd100k_night_train", "bdd100k_night_val"),
}
RECIPES = [
    "adabn",
    "default",
    "mean_teacher",
    "soap",
    "tent",
    "shot",
    "rpl",
    "slr",
    "sentry",
    "s4t",
]
SHORTENED = {  # on the detector
    "soap": {"SOLVER.MAX_ITER": 50},
    "mean_teacher": {"SOLVER.MAX_ITER": 40, "SFOD.SURVEY_IMAGES": 48},
    **{
        name: {"SOLVER.MAX_ITER": 20, "SFOD.SURVEY_IMAGES": 48}
        for name in ("shot", "rpl", "slr", "sentry", "s4t")
    },
}
TERMS = {
    "image": "image_alignment",
    "instance": "instance_alignment",
    "consistency": "alignment_consistency",
}
ABLATION = ["none", "image", "image+instance", "image+instance+consistency"]


def detection(
    models: Path, shift: str, method: str, overrides: dict[str, Any], output: Path
) -> None:
    """Adapt the benchmark's detector, unless `method` is "source", and score it on val."""
    config, weights = models / "bdd_day_r18_fpn.yaml", models / "bdd_day_r18_fpn.pth"
    images, val = SHIFTS[shift]
    if method != "source":
        sfod.adapt(
            config,
            weights,
            images,
            output,
            method,
            classes=CLASSES,
            resume=True,
            overrides=overrides,
        )
        weights = output / "model_final.pth"
    sfod.evaluate(config, weights, val, output, classes=CLASSES)


def other_task(data: str, method: str, output: Path) -> None:
    """Train the source model of PACS or CamVid if need be, then adapt or just score it."""
    if not Path(f"output/source_{data}/model_final.pth").exists():
        sfod.train(f"configs/source_{data}.yaml", resume=True)
    overrides = {"OUTPUT_DIR": output} | ({} if method == "source" else {"SFOD.RECIPE": method})
    sfod.train(
        f"configs/adapt_{data}.yaml", resume=True, eval_only=method == "source", overrides=overrides
    )


def experiments(models: Path) -> dict[str, Callable[[Path], None]]:
    """Name -> a function of the output folder."""
    found: dict[str, Callable[[Path], None]] = {}
    for shift in SHIFTS:
        for method in ["source", *RECIPES]:
            short = SHORTENED.get(method, {})
            found[f"{shift}/{method}"] = partial(detection, models, shift, method, short)
        for kept in ABLATION:
            off = {loss: None for term, loss in TERMS.items() if term not in kept.split("+")}
            overrides = {"DATASETS.TRAIN": [SHIFTS["day"][0]], "SFOD.LOSSES": off}
            recipe = "configs/recipes/da_faster_short.yaml"
            found[f"{shift}/da_faster:{kept}"] = partial(
                detection, models, shift, recipe, overrides
            )
    for data, extra in {"pacs": [], "camvid": ["s4t"]}.items():
        for method in ["source", "adabn", "tent", "shot", "rpl", "slr", "sentry", *extra]:
            found[f"{data}/{method}"] = partial(other_task, data, method)
    return found


def cell(name: str) -> str:
    """An experiment's figure, or nothing if it has not run."""
    for result in read_results(OUTPUT / name).values():
        if "AP50" not in result:
            return f"{result.get('accuracy', result.get('mIoU')):.1f}"
        steady = mean(result["per_class_AP50"][name] for name in ("person", "car", "truck"))
        return f"{steady:.1f} ({result['AP50']:.1f})"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", type=Path)
    parser.add_argument("patterns", nargs="*")
    arguments = parser.parse_args()
    os.environ["DETECTRON2_DATASETS"] = str(arguments.benchmark / "data")
    keep_freed_memory()
    for name, run in experiments(arguments.benchmark / "models").items():
        if any(fnmatch(name, pattern) for pattern in arguments.patterns) and not cell(name):
            run(OUTPUT / name)
    tables = {
        (*SHIFTS, "pacs", "camvid"): ["source", *RECIPES],
        ("fog", "night"): [f"da_faster:{kept}" for kept in ABLATION],
    }
    for columns, rows in tables.items():
        print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for row in rows:
            print(f"| `{row}` | {' | '.join(cell(f'{column}/{row}') for column in columns)} |")


if __name__ == "__main__":
    main()
