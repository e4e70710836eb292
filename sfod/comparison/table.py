"""A comparison's table and plot."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from matplotlib.figure import Figure

from sfod.comparison.rules import RULES
from sfod.errors import printable
from sfod.files import write_text
from sfod.report.results import FORMAT_VERSION, Rows

FILE = "comparison.json"


def spread(values: list[float]) -> float:
    """The standard deviation over seeds; 0 for one."""
    return stdev(values) if len(values) > 1 else 0.0


def table(comparison: Mapping[str, Any]) -> Rows:
    """A row for each method and rule."""
    rows = [["method", "chosen by", comparison["metric"], "seeds", "seconds a run"]]
    for row in comparison["rows"]:
        scores = row["scores"]
        figure = f"{mean(scores):.1f}" + f" ± {spread(scores):.1f}" * (len(scores) > 1)
        cost = f"{mean(row['seconds']):.0f}"
        rows.append([row["method"], row["rule"], figure, str(len(scores)), cost])
    return rows


def _plot(comparison: Mapping[str, Any]) -> Figure:
    rows = comparison["rows"][::-1]
    figure = Figure((8, 1 + 0.25 * len(rows)), layout="constrained")
    scores, costs = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    places, figures = range(len(rows)), [row["scores"] for row in rows]
    scores.errorbar([mean(x) for x in figures], places, xerr=[spread(x) for x in figures], fmt="o")
    scores.set_yticks(places, [f"{r['method']} ({r['rule']})" for r in rows], parse_math=False)
    scores.set_xlabel(f"{comparison['metric']}, mean ± standard deviation over seeds")
    scores.grid(axis="y", alpha=0.3)
    costs.barh(places, [mean(row["seconds"]) for row in rows], color="grey")
    costs.set_xlabel("seconds a run")
    return figure


def write(folder: Path, comparison: Mapping[str, Any]) -> None:
    """Write comparison.json, .md and .png."""

    def text(cell: str) -> str:
        return re.sub(r"([\\`*|<>\[\]&$~]|\b_|_\b)", r"\\\1", printable(" ".join(cell.split())))

    header, *body = (f"| {' | '.join(map(text, row))} |" for row in table(comparison))
    rules = dict.fromkeys(row["rule"] for row in comparison["rows"])
    lines = [
        f"Scored on {text(comparison['dataset'])}: the mean and standard deviation over seeds.",
        "A run's seconds include the source training that it starts from.\n",
        *(header, "|---" * 5 + "|", *body, ""),
        *(f"- `{rule}`: {RULES[rule]}." for rule in rules),
    ]
    content = {"format_version": FORMAT_VERSION, **comparison}
    write_text(folder / FILE, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    write_text(folder / "comparison.md", "\n".join(lines) + "\n")
    _plot(comparison).savefig(folder / "comparison.png", dpi=110)
