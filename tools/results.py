#!/usr/bin/env python
"""Print the detection tables of docs/results.md from the figures in tools/recorded_results.json.

    tools/results.py [BENCHMARK PATTERN ...]

BENCHMARK is the folder with `data/` and `models/`. Experiments whose names match a pattern, such as
'fog/*', are run first into output/results, and their figures replace the recorded ones.
"""

import argparse
import json
import os
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean
from typing import Any

from experiments import (
    DA_FASTER,
    OUTPUT,
    RECIPES,
    SHIFTS,
    VARIATIONS,
    VARIED,
    experiments,
    steady_ap50,
)

from sfod.comparison.table import spread
from sfod.engine.runtime import keep_freed_memory
from sfod.files import read_json, write_text
from sfod.report.results import read_results

RECORD = Path(__file__).with_name("recorded_results.json")
TABLES = [
    [
        "source",
        "default",
        "no_teacher",
        "folded",
        "30_labels",
        "30_labels_alone",
        "mixed",
    ],
    [*RECIPES, "soap_after_statistics"],
    [f"da_faster:{kept}" for kept in DA_FASTER],
]


def record(name: str, shifts: list[str]) -> None:
    """Store a finished experiment's figures, under "NAME on SHIFT"."""
    recorded, results = read_json(RECORD), read_results(OUTPUT / name)
    for shift in shifts:
        result = results[SHIFTS[shift][1]]
        figures = {"three_classes": steady_ap50(result), "seven_classes": result["AP50"]}
        recorded[f"{name} on {shift}"] = {key: round(x, 2) for key, x in figures.items()}
    lines = (f" {json.dumps(key)}: {json.dumps(recorded[key])}" for key in sorted(recorded))
    write_text(RECORD, "{\n" + ",\n".join(lines) + "\n}\n")


def cell(recorded: dict[str, Any], shift: str, variant: str) -> str:
    """The mean over the recorded seeds; empty if there is none."""
    name = "fog+night/no_teacher" if variant == "mixed" else f"{shift}/{variant}"
    keys = (f"{name}{seed} on {shift}" for seed in ("", ":1", ":2"))
    runs = [recorded[key] for key in keys if key in recorded]
    if not runs:
        return ""
    three = [run["three_classes"] for run in runs]
    seeds = f" ± {spread(three):.1f}, {len(runs)} seeds" if len(runs) > 1 else ""
    return f"{mean(three):.1f}{seeds} ({mean(run['seven_classes'] for run in runs):.1f})"


def variations_table(recorded: dict[str, Any]) -> str:
    """The three-class figure of each of the `VARIATIONS`, with seed 0."""
    lines = [f"| | {' | '.join(f'`{x}`' for x in VARIED)} |", "|---" * (len(VARIED) + 1) + "|"]
    for variation in ("", *VARIATIONS):
        suffix = f"+{variation}" if variation else ""
        runs = [recorded.get(f"{name}{suffix} on {name.split('/')[0]}") for name in VARIED]
        cells = [f"{run['three_classes']:.1f}" if run else "" for run in runs]
        label = f"`{variation}`" if variation else "As shipped"
        if any(cells):
            lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(lines)


def tables() -> list[str]:
    """Each of `TABLES` in Markdown, without the rows, columns and tables that have no figure."""
    recorded, texts = read_json(RECORD), []
    for variants in TABLES:
        shifts = [x for x in SHIFTS if any(cell(recorded, x, variant) for variant in variants)]
        lines = [f"| | {' | '.join(shifts)} |", "|---" * (len(shifts) + 1) + "|"]
        for variant in variants:
            if any(cells := [cell(recorded, shift, variant) for shift in shifts]):
                lines.append(f"| `{variant}` | {' | '.join(cells)} |")
        if shifts:
            texts.append("\n".join(lines))
    if any(f"+{variation} on " in key for key in recorded for variation in VARIATIONS):
        texts.append(variations_table(recorded))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", type=Path, nargs="?", default=Path())
    parser.add_argument("patterns", nargs="*")
    arguments = parser.parse_args()
    os.environ["DETECTRON2_DATASETS"] = str(arguments.benchmark / "data")
    keep_freed_memory()
    known = experiments(arguments.benchmark / "models")
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in known):
            parser.error(f"no experiment matches {pattern}")
    for name, run in known.items():
        if any(fnmatch(name, pattern) for pattern in arguments.patterns):
            if len(read_results(OUTPUT / name)) < len(run.shifts):
                run(OUTPUT / name)
            record(name, list(run.shifts))
    print("\n\n".join(tables()))


if __name__ == "__main__":
    main()
