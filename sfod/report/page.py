"""report.html: one file, with its pictures inside."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from sfod.errors import printable
from sfod.evaluation import SCORERS
from sfod.files import read_text, write_text
from sfod.report.differences import Differences
from sfod.report.results import Results, Rows, class_table, score_table
from sfod.verdict import Evidence, Verdict
from sfod.verdict.thresholds import THRESHOLDS

REPORT_FILE = "report.html"


@dataclass
class RunSummary:
    """What the page shows of a training run, besides its scores.

    Attributes:
        evidence: what the verdict rests on.
        examples: each image's name, and its pictures by the model that drew them.
        behaviour: figures that need no label.
        candidates: the guard's score for each model that it considered.
        teachers: the outside teachers' class matching and weights.
    """

    facts: dict[str, str | list[str]]
    verdict: Verdict | None = None
    evidence: Evidence | None = None
    differences: Differences | None = None
    examples: list[tuple[str, dict[str, Image.Image]]] = field(default_factory=list)
    behaviour: Rows = field(default_factory=list)
    candidates: Rows = field(default_factory=list)
    teachers: Rows = field(default_factory=list)
    super_target: Image.Image | None = None


def write_page(path: Path, results: Results, run: RunSummary | None = None) -> None:
    """Write the page for some results and, after training, the run that they come from."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("sfod", "report"), autoescape=True)
    environment.filters["embedded"] = _embedded
    scores = [
        {"name": name, "result": result, "table": score_table(result), "curves": _curves(result)}
        for name, result in results.items()
    ]
    parts: dict[str, Any] = {"scores": scores, "run": run}
    if run:
        parts["history"] = _history(path.parent / "metrics.json")
    if run and run.verdict and run.evidence:
        parts["by_class"] = class_table(run.verdict)
        parts["by_threshold"] = _by_threshold(run.evidence, list(run.verdict.thresholds))
    write_text(path, environment.get_template("page.html").render(parts))


def _embedded(picture: Image.Image | Figure) -> str:
    file, kind = io.BytesIO(), "png" if isinstance(picture, Figure) else "jpeg"
    if isinstance(picture, Figure):
        picture.savefig(file, format=kind, dpi=100)
    else:
        picture.save(file, format=kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _panels(titles: Sequence[str]) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), 4)
    rows = -(-len(titles) // columns)
    figure = Figure((2.7 * columns, 2.2 * rows))
    figure.subplots_adjust(0.22 / columns, 0.2 / rows, 0.98, 1 - 0.13 / rows, 0.35, 0.55)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for axis, title in zip(axes, titles):
        axis.set_title(printable(title), fontsize=9, parse_math=False)
        axis.tick_params(labelsize=8)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _curves(result: Mapping[str, Any]) -> Figure | None:
    """Precision against recall at IoU 0.5, for the first 16 classes."""
    names = list(result.get("precision_at_recall", {}))[:16]
    if not names:
        return None
    figure, axes = _panels(names)
    models = (
        {"source": result["source"], "adapted": result} if "source" in result else {"model": result}
    )
    for axis, name in zip(axes, names):
        for label, model in models.items():
            colour = "grey" if label == "source" else "C0"
            axis.plot(range(0, 101, 5), model["precision_at_recall"][name], colour, label=label)
        axis.set(xlim=(0, 100), ylim=(0, 102))
    axes[0].legend(fontsize=8, frameon=False)
    return figure


def _by_threshold(evidence: Evidence, classes: Sequence[str]) -> Figure:
    """Precision and recall against the threshold, for the first 12 classes that count."""
    labels = evidence.counted[:12]
    figure, axes = _panels([classes[label] for label in labels])
    for axis, label in zip(axes, labels):
        for role, colour in {"source": "grey", "adapted": "C0"}.items():
            matched = getattr(evidence, role)
            true, false = matched.by_threshold([label], evidence.weights, THRESHOLDS)
            objects, found = matched.objects(evidence.weights)[label], true + false > 0
            precision = 100 * true[found] / (true + false)[found]
            axis.plot(THRESHOLDS[found], precision, colour, label=role)
            axis.plot(THRESHOLDS, 100 * true / max(objects, 1e-9), colour, linestyle="--")
        axis.set(xlim=(0, 1), ylim=(0, 102))
    axes[0].legend(fontsize=8, frameon=False)
    return figure


def _history(path: Path) -> Figure | None:
    """The scores of `TEST.EVAL_PERIOD`, the pseudo-label count and the losses over the steps."""
    steps = {}
    for line in read_text(path).splitlines() if path.exists() else ():
        if (
            line.startswith("{") and line.endswith("}") and line.count("{") == 1
        ):  # not cut by a kill
            values = json.loads(line)
            steps[values["iteration"] + 1] = values  # the last time, if a resume repeated it
    names = {name for values in steps.values() for name in values}
    main = tuple(f"/{scorer.metrics[0]}" for scorer in SCORERS.values())
    shown = [
        *sorted(name for name in names if name.endswith(main)),
        *sorted(name for name in names if name.endswith("_per_image")),
        *sorted(name for name in names if name.startswith("loss") and not name.endswith(main)),
    ]
    if len(steps) < 2 or not shown:
        return None
    figure, axes = _panels([name.replace("_", " ")[-36:] for name in shown])
    for axis, name in zip(axes, shown):
        axis.plot(*zip(*sorted((step, v[name]) for step, v in steps.items() if name in v)), ".-")
    return figure
