"""results.json, and the tables made from it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sfod.data.classes import Labels
from sfod.errors import SfodError
from sfod.evaluation import SCORERS
from sfod.files import read_json, write_text
from sfod.verdict import Verdict

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1

Results = dict[str, dict[str, Any]]
Rows = list[list[str]]  # a table, its header first


def entry(
    cfg: CfgNode | None, labels: Labels, figures: Mapping[str, Any], model: str, selection: str
) -> dict[str, Any]:
    """One evaluation: its figures, which model they are of, and the protocol."""
    task = labels.dataset.task
    protocol = {
        "task": task,
        "images": len(labels.frames),
        "classes": list(figures[SCORERS[task].per_class]),
        "fog": getattr(labels.dataset, "fog", None),
        "time_of_day": getattr(labels.dataset, "time_of_day", None),
        "short_side": cfg and cfg.INPUT.MIN_SIZE_TEST,
    }
    if task == "detection":
        protocol["images_without_objects"] = sum(not len(f.names) for f in labels.frames)
    return {
        **figures,
        "model": model,
        "selection": selection,
        "protocol": {key: value for key, value in protocol.items() if value is not None},
        "format_version": FORMAT_VERSION,
    }


def read_results(folder: Path) -> Results:
    """A folder's results, if it has any."""
    path = folder / RESULTS_FILE
    results = read_json(path) if path.exists() else {}
    if not isinstance(results, dict) or not all(
        isinstance(result, dict) and result.get("format_version") == FORMAT_VERSION
        for result in results.values()
    ):
        raise SfodError(f"{path} is not from this version of sfod. Use another output folder.")
    return results


def record(folder: Path, new: Results) -> Results:
    """Add evaluations to a folder's results. One that differs moves the last under "earlier"."""
    results = read_results(folder)
    for name, result in new.items():
        old = results.get(name, {})
        if all(old.get(key) == value for key, value in result.items()):
            continue
        earlier = [*old.pop("earlier", []), old] if old else []
        results[name] = result | ({"earlier": earlier} if earlier else {})
    write_text(folder / RESULTS_FILE, json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    return results


def score_table(result: Mapping[str, Any], most_classes: int | None = None) -> Rows:
    """An evaluation's figures, beside the source model's where it has them."""
    scorer, source = SCORERS[result["protocol"]["task"]], result.get("source")
    models = [source, result] if source else [result]
    rows = [(name, [model[name] for model in models]) for name in scorer.metrics if name in result]
    by_class = result[scorer.per_class]
    if len(by_class) <= (most_classes or len(by_class)):
        metric = scorer.per_class.removeprefix("per_class_")
        rows += [
            (f"{metric} {name}", [m[scorer.per_class][name] for m in models]) for name in by_class
        ]
    return comparison(rows)


def class_table(verdict: Verdict) -> Rows:
    """Each class that the images hold, with its boxes, AP50 and thresholds; most frequent first."""
    estimated = "" if verdict.basis == "labels" else "estimated "
    header = ["", f"{estimated}boxes", "source", "adapted", f"{estimated}change", "threshold"]
    rows = [header + (["best F1 at"] if verdict.best_f1_thresholds else [])]
    for name, figures in sorted(verdict.classes.items(), key=lambda x: -x[1]["boxes"]):
        source, adapted = figures["source"], figures["adapted"]
        thresholds = [x[name] for x in (verdict.thresholds, verdict.best_f1_thresholds) if x]
        rows.append(
            [
                name if figures["counts"] else f"{name} (too few)",
                str(figures["boxes"]),
                *(f"{source:.1f}", f"{adapted:.1f}", f"{adapted - source:+.1f}"),
                *(f"{threshold:.2f}" for threshold in thresholds),
            ]
        )
    return rows


def comparison(rows: list[tuple[str, list[float]]]) -> Rows:
    """Named figures of one model, or of the source and adapted models with their difference."""
    both = len(rows[0][1]) == 2
    header = ["", "source", "adapted", "change"] if both else ["", "score"]
    body = [
        [name, *(f"{x:.1f}" for x in values), *[f"{values[-1] - values[0]:+.1f}"] * both]
        for name, values in rows
    ]
    return [header, *body]
