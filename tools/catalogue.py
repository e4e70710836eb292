#!/usr/bin/env python
"""Run catalogue methods briefly on the benchmark's detector, and print docs/catalogue.md's table.

    tools/catalogue.py BENCHMARK [RECIPE ...]

Each stage of a method takes 20 steps of two images a domain. The score is on a quarter of the fog
val frames. Runs are kept in output/results, so a second call only prints.
"""

import os
import sys
from pathlib import Path

from experiments import CLASSES, OUTPUT, SHIFTS, model_files, steady_ap50

from sfod.checkpoint.weights import load_model, read_weights
from sfod.comparison.runs import Benchmark
from sfod.engine.inference import score
from sfod.engine.runtime import keep_freed_memory
from sfod.methods.domains import open_labels

SOURCE_FREE = ["source", "adabn", "target_norm", "slr", "input_transform", "seg_sfda", "gta"]
PREPARED = ["erm", "bufr", "gsfda", "cpss", "ttt"]
WITH_SOURCE = ["mixstyle", "sagnet", "srm", "stylized", "dsbn", "transnorm", "mda", "dson", "bne"]


def measure(models: Path, recipe: str) -> str:
    """A row of the table. Methods that need two labelled domains get the day frames' halves."""
    config, weights = model_files(models)
    (day, _), (target, val) = SHIFTS["day"], SHIFTS["fog"]
    test = f"{val}[:25%]"
    steps = 0 if recipe in ("adabn", "target_norm") else 20
    settings = ["MODEL.WEIGHTS", str(weights), "SFOD.CLASSES", CLASSES, "SFOD.SURVEY_IMAGES", 32]
    settings += ["SFOD.TARGET", [target], "DATASETS.TEST", [test], "SOLVER.MAX_ITER", steps]
    benchmark = Benchmark(config, [*settings, "SOLVER.IMS_PER_BATCH", 2], OUTPUT / "catalogue", 1)
    sources = [f"{day}[:50%]", f"{day}[50%:]"] if recipe in ("dson", "bne") else [day]
    cfg, model = benchmark.cfg, benchmark.run(recipe, 0, 0, sources).models[-1]

    def figures() -> dict:
        labels = open_labels(cfg, test, CLASSES)
        return score(cfg, load_model(cfg, read_weights(model)), labels, "Scoring")

    return f"| `{recipe}` | {steady_ap50(benchmark.remembered([model], test, figures)):.1f} |"


def main() -> None:
    benchmark, *recipes = sys.argv[1:]
    os.environ["DETECTRON2_DATASETS"] = str(Path(benchmark, "data"))
    keep_freed_memory()
    recipes = recipes or [*SOURCE_FREE, *PREPARED, *WITH_SOURCE]
    rows = [measure(Path(benchmark, "models"), recipe) for recipe in recipes]
    print("| Recipe | Fog |", "|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
