#!/usr/bin/env python
"""Run recipes at five times their length, for the last tables of docs/catalogue.md.

    tools/long_runs.py CONFIG RECIPE ... [--seeds 0 1 2]

CONFIG is a benchmark for `sfod compare`. Every stage of a recipe is lengthened, and so is the
source training that it starts from. Runs are kept in output/long_runs, so a second call only
prints.
"""

import argparse
from pathlib import Path
from statistics import mean
from typing import Any

from detectron2.config import CfgNode

from sfod.comparison.runs import Benchmark
from sfod.comparison.table import spread
from sfod.engine.runtime import keep_freed_memory

FACTOR = 5


class LongBenchmark(Benchmark):
    def config(self, method: str, *pairs: Any) -> CfgNode:
        steps = super().config(method, *pairs).SOLVER.MAX_ITER
        return super().config(method, *pairs, "SOLVER.MAX_ITER", FACTOR * steps)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    keep_freed_memory()
    benchmark = LongBenchmark(arguments.config, [], Path("output/long_runs"), checkpoints=1)
    sources, test = benchmark.cfg.DATASETS.TRAIN, benchmark.cfg.DATASETS.TEST[0]
    for recipe in arguments.recipes:
        models = [benchmark.run(recipe, seed, 0, sources).models[-1] for seed in arguments.seeds]
        scores = [benchmark.score(model, test) for model in models]
        print(f"| `{recipe}` | {mean(scores):.1f} ± {spread(scores):.1f} |", flush=True)


if __name__ == "__main__":
    main()
