"""Looking at a finished run without labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sfod.data.images import read_image
from sfod.data.super_target import SuperTarget
from sfod.engine.run import Outcome
from sfod.errors import some
from sfod.evaluation import Detections
from sfod.methods import Consensus
from sfod.methods.base import evaluating
from sfod.methods.candidates import describe_candidate
from sfod.report.drawing import SHOWN_SCORE, draw_output, to_picture
from sfod.report.page import RunSummary
from sfod.report.results import comparison

_SAMPLE = 24
_EXAMPLES = 6


def summarize(
    cfg: CfgNode,
    outcome: Outcome,
    models: Mapping[str, Any],
    classes: Sequence[str],
) -> RunSummary:
    """A run's facts and, unless two detectors are compared, pictures and counts on a sample."""
    summary = RunSummary(
        {
            "method": cfg.SFOD.RECIPE or "as configured",
            "started from": cfg.MODEL.WEIGHTS or "random weights",
            "labelled images": ", ".join(cfg.DATASETS.TRAIN) or "none",
            "unlabelled target": some(cfg.SFOD.TARGET, 20) or "none",
            "earlier runs": [
                f"{run['method'] or 'training'} on {some(run['target'] or run['labelled'])}"
                for run in outcome.weights.lineage[:-1]
            ]
            or "none recorded",
            "result": outcome.weights.origin,
            "chosen": outcome.weights.selection,
            "unreadable images": some(outcome.skipped_images, 50) or "none",
            "skipped steps": str(outcome.failed_steps),
        }
    )
    if outcome.guard and (scores := outcome.guard.candidates.scores):
        shipped = outcome.guard.candidates.best_step
        summary.candidates = [["", "AP50 against the teachers", ""]] + [
            [describe_candidate(step), f"{score:.1f}", "shipped" if step == shipped else ""]
            for step, score in scores.items()
        ]
    if isinstance(outcome.method, Consensus):
        summary.teachers = outcome.method.outside.table()
    for view in outcome.learner.views.stateful:
        if isinstance(view, SuperTarget):
            summary.super_target = to_picture(view.perturbation * 255)
    if len(models) == 1 or outcome.learner.adapter.task != "detection":
        _show_sample(summary, outcome, models, classes)
    return summary


def _show_sample(
    summary: RunSummary, outcome: Outcome, models: Mapping[str, Any], classes: Sequence[str]
) -> None:
    cfg, domains = outcome.method.cfg, outcome.method.domains
    figures: list[list[dict[str, float]]] = []  # by image, then model
    for batch in domains.deployed.calibration_batches(min(_SAMPLE, cfg.SFOD.SURVEY_IMAGES), 1):
        with evaluating(outcome.learner):
            found = {name: model(batch)[0] for name, model in models.items()}
        figures.append([_figures(output, classes) for output in found.values()])
        if len(summary.examples) < _EXAMPLES:
            image = read_image(batch[0]["file_name"], domains.deployed.pixel_range)
            pictures = {name: draw_output(image, x, classes, 640) for name, x in found.items()}
            summary.examples.append((Path(batch[0]["file_name"]).name, pictures))
    means = {
        name: np.mean([[model[name] for model in image] for image in figures], axis=0).tolist()
        for name in figures[0][0]
    }
    summary.behaviour = comparison(
        [(k, v) for i, (k, v) in enumerate(means.items()) if i == 0 or any(v)]
    )


def _figures(output: Mapping[str, Any], classes: Sequence[str]) -> dict[str, float]:
    if "instances" not in output:
        logits = output["logits"] if "logits" in output else output["sem_seg"]
        return {"mean confidence, %": 100 * float(logits.softmax(dim=0).amax(dim=0).mean())}
    found = Detections.of(output)
    counts = np.bincount(found.classes[found.scores >= SHOWN_SCORE], minlength=len(classes))
    by_class = {f"  of class {name}": float(count) for name, count in zip(classes, counts)}
    return {
        f"boxes per image with a score of at least {SHOWN_SCORE}": float(counts.sum()),
        **by_class,
    }
