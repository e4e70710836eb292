#!/usr/bin/env python
"""Print the detection tables of docs/results.md from the runs recorded in output/results.

    tools/results.py BENCHMARK [PATTERN ...]

BENCHMARK is the folder with `data/` and `models/`. Experiments whose names match a pattern, such as
'fog/*', are run first, unless they have a result already. Run it from the repository's root.
"""

import argparse
import os
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean

from experiments import ABLATIONS, DA_FASTER, OUTPUT, RECIPES, SHIFTS, experiments, steady_ap50

from sfod.comparison.table import spread
from sfod.engine.runtime import keep_freed_memory
from sfod.report.results import read_results

TABLES = [
    ["source", "default", "folded", "20_images", "no_objects", "mixed", *ABLATIONS, "foundation"],
    list(RECIPES),
    [f"da_faster:{kept}" for kept in DA_FASTER],
]


def cell(shift: str, variant: str) -> str:
    """The mean over the seeds that have run; nothing if none has."""
    name = "fog+night/default" if variant == "mixed" else f"{shift}/{variant}"
    runs = (read_results(OUTPUT / f"{name}{seed}") for seed in ("", ":1", ":2"))
    results = [run[SHIFTS[shift][1]] for run in runs if SHIFTS[shift][1] in run]
    if not results:
        return ""
    steady = [steady_ap50(result) for result in results]
    seeds = f" ± {spread(steady):.1f}, {len(steady)} seeds" * (len(steady) > 1)
    return f"{mean(steady):.1f}{seeds} ({mean(r['AP50'] for r in results):.1f})"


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
        wanted = any(fnmatch(name, pattern) for pattern in arguments.patterns)
        if wanted and len(read_results(OUTPUT / name)) < len(run.shifts):
            run(OUTPUT / name)
    for rows in TABLES:
        print(f"\n| | {' | '.join(SHIFTS)} |\n{'|---' * (len(SHIFTS) + 1)}|")
        for row in rows:
            if any(cells := [cell(shift, row) for shift in SHIFTS]):
                print(f"| `{row}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
