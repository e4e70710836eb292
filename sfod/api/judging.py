"""After a run: scoring its result against its start, and the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.checkpoint.weights import Weights
from sfod.data.classes import Labels
from sfod.data.images import image_size
from sfod.data.loader import Loader, fit_to
from sfod.engine.inference import collect, digests
from sfod.engine.run import Outcome
from sfod.evaluation import SCORERS, Detections
from sfod.report.results import Results, entry
from sfod.verdict import Evidence, Predictions, Verdict, decide

_UNJUDGED_SAMPLE = 24  # images for the report, where there are no others


@dataclass
class Assessment:
    """What is known of a run's result. Only an adapted detector has more than `results`.

    Attributes:
        evidence: on each labelled data set, or else on the guard's images, if there are any.
        predictions: both models' on the images that decide, or on a sample of the target.
    """

    results: Results = field(default_factory=dict)
    evidence: list[Evidence] = field(default_factory=list)
    predictions: Predictions | None = None
    verdict: Verdict | None = None


def assess(
    cfg: CfgNode,
    outcome: Outcome,
    start: Weights,
    models: Mapping[str, Any],
    tests: Mapping[str, Labels],
    classes: Sequence[str],
) -> Assessment:
    """Score the "adapted" one of the `models`, and compare it with the "source" if there is one."""
    assessment, result = Assessment(), outcome.weights
    compared = "source" in models and outcome.learner.adapter.task == "detection"
    for name, labels in tests.items():
        found = _digests(cfg, models, labels)
        figures = {k: SCORERS[labels.dataset.task](labels).score(x) for k, x in found.items()}
        scores = entry(cfg, labels, figures["adapted"], result.origin, result.selection)
        if "source" in models:
            scores["source"] = figures["source"] | {"model": start.origin}
        assessment.results[name] = scores
        if compared:
            predictions = Predictions([frame.file_name for frame in labels.frames], **found)
            by_class = [figures[role]["per_class_AP50"] for role in ("source", "adapted")]
            assessment.evidence.append(Evidence.from_labels(name, labels, predictions, by_class))
            assessment.predictions = assessment.predictions or predictions
    if not compared:
        return assessment

    guard, target = outcome.guard, outcome.method.domains.deployed
    if not tests and guard is not None:
        indices = [index for index in guard.judged if target.files[index] not in target.skipped]
        assessment.predictions = predictions = _predict(cfg, models, target, indices)
        teachers = [fit_to(guard.labels[i], image_size(target.files[i]), []) for i in indices]
        weights = [guard.judged[index] for index in indices]
        assessment.evidence = [Evidence.from_teachers(teachers, weights, predictions, len(classes))]
    elif not tests:
        sample = target.calibration_batches(min(_UNJUDGED_SAMPLE, len(target)), 1)
        indices = sorted(
            {x for own in comm.all_gather([b[0]["index"] for b in sample]) for x in own}
        )
        assessment.predictions = _predict(cfg, models, target, indices)
    kept = result.selection if outcome.kept_source else ""
    assessment.verdict = decide(assessment.evidence, classes, cfg.SFOD.OPERATING_THRESHOLD, kept)
    return assessment


def _for_each[T](models: Mapping[str, Any], run: Callable[[str, Any], T]) -> dict[str, T]:
    """`run(role, model)` by role. A source model that is also the result runs only once."""
    if models["adapted"] is models.get("source"):
        return dict.fromkeys(models, run("source", models["source"]))
    return {role: run(role, model) for role, model in models.items()}


def _digests(cfg: CfgNode, models: Mapping[str, Any], labels: Labels) -> dict[str, list[Any]]:
    return _for_each(models, lambda role, x: digests(cfg, x, labels, f"Scoring the {role} model"))


def _predict(
    cfg: CfgNode, models: Mapping[str, Any], target: Loader, indices: Sequence[int]
) -> Predictions:
    files = [target.files[index] for index in indices]

    def detect(role: str, model: Any) -> list[Detections]:
        return collect(cfg, model, files, "Comparing", lambda _, output: Detections.of(output))

    return Predictions(files, **_for_each(models, detect))
