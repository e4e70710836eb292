"""`sfod adapt` and `sfod train`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.api.inputs import (
    Config,
    Model,
    Overrides,
    Pathlike,
    Paths,
    as_list,
    open_model,
    open_tests,
    pairs,
    require_options,
)
from sfod.api.judging import assess
from sfod.api.processes import in_processes
from sfod.api.publishing import publish
from sfod.api.run_result import RunResult
from sfod.api.scoring import score_weights
from sfod.api.teacher_option import teacher_settings
from sfod.checkpoint.class_names import class_names, or_numbers
from sfod.checkpoint.weights import Weights, inherit_pixel_range, load_model, read_weights
from sfod.config import training_config
from sfod.config.checks import check_effective
from sfod.config.merge import parse_pairs
from sfod.data.classes import Labels
from sfod.deployment.own_library import library_result
from sfod.engine import runtime
from sfod.engine.inference import Predictor, score
from sfod.engine.output_folder import claim, logging_to, reporting
from sfod.engine.run import MODEL_FILE, check_output, fit
from sfod.errors import SfodError
from sfod.evaluation import SCORERS
from sfod.methods import open_domains
from sfod.progress import console
from sfod.report.differences import differences
from sfod.report.results import Results
from sfod.report.summary import summarize
from sfod.solver.schedule import count_steps

logger = logging.getLogger(__name__)


@in_processes
@reporting()
def adapt(
    config_file: Config | None = None,
    weights: Model = None,
    images: Paths = (),
    output: Pathlike = "",
    method: str = "default",
    *,
    model: Pathlike | None = None,
    classes: Sequence[str] | None = None,
    dataset: Paths | None = None,
    teacher: Paths | None = None,
    labels: Paths | None = None,
    resume: bool = False,
    overrides: Overrides = (),
) -> RunResult:
    """Adapt a trained model to unlabelled images and videos, as `output/model_final.pth`.

    Args:
        config_file: the model's own detectron2 config: a YAML file, a LazyConfig or a `CfgNode`.
        weights: a file, a built model or a state dict; None for the config's `MODEL.WEIGHTS`.
        method: a recipe's name or file.
        model: in place of `config_file`: a Hugging Face detector's name or folder,
            "torchvision://NAME" with `weights`, or a name in detectron2's model zoo.
        dataset: labelled images to score both models on afterwards. They steer nothing. The first
            is from the target and decides the verdict; any others show forgetting.
        teacher: other detectors that vote on the pseudo-labels: a Hugging Face model's name or
            folder, a JSON file of predictions, or both; or "none". The default method otherwise
            downloads facebook/detr-resnet-50.
        labels: a few labelled target images, which train beside the rest.
        overrides: config keys, as a dict or as `[KEY, VALUE, ...]`.

    Returns:
        The scores by `dataset`, with the adapted `model` and the `verdict` as attributes.
    """
    require_options(images=images, output=output)
    settings = pairs(
        overrides,
        classes,
        OUTPUT_DIR=output,
        SFOD__TARGET=as_list(images),
        DATASETS__TEST=as_list(dataset),
        DATASETS__TRAIN=as_list(labels),
        SFOD__LABELLED_TARGET=True if labels else None,
    )
    settings += teacher_settings(teacher, method, settings)
    cfg, start, names = open_model(config_file, method, settings, weights, model)
    check_effective(cfg, parse_pairs(settings))
    return _run(cfg, start, names, resume)


@in_processes
@reporting()
def train(
    config_file: Config,
    *,
    classes: Sequence[str] | None = None,
    resume: bool = False,
    eval_only: bool = False,
    overrides: Overrides = (),
) -> Results:
    """Run the experiment in a config file, or with `eval_only` just score it."""
    settings = pairs(overrides, classes)
    cfg = training_config(config_file, settings)
    runtime.start(cfg)
    finished = Path(cfg.OUTPUT_DIR, MODEL_FILE)
    which = "the given weights"
    if eval_only and "MODEL.WEIGHTS" not in settings[::2]:
        which = (
            "the finished run"
            if finished.exists()
            else f"the source model, as there is no {finished}"
        )
        cfg.MODEL.WEIGHTS = str(finished) if finished.exists() else cfg.MODEL.WEIGHTS
    weights = read_weights(cfg.MODEL.WEIGHTS)
    if weights.trained and not eval_only:
        cfg = training_config(config_file, settings, trained=True)
    inherit_pixel_range(cfg, weights)
    required = bool(cfg.DATASETS.TEST or cfg.DATASETS.TRAIN)
    names = class_names(cfg, weights, cfg.DATASETS.TRAIN or cfg.SFOD.TARGET, required)
    if not eval_only:
        check_effective(cfg, parse_pairs(settings))
        return _run(cfg, weights, names, resume)
    if not cfg.DATASETS.TEST:
        raise SfodError("Nothing to score: DATASETS.TEST is empty.")
    console.print(f"Scoring {which}: {cfg.MODEL.WEIGHTS}")
    return score_weights(cfg, weights, names)


def _run(cfg: CfgNode, start: Weights, names: list[str], resume: bool) -> RunResult:
    with claim(Path(cfg.OUTPUT_DIR)):
        check_output(cfg, resume)
        return _train_and_score(cfg, start, names, resume)


def _warn_of_overlap(training_files: Sequence[str], tests: Mapping[str, Labels]) -> None:
    """Scores on images whose labels have trained are too high."""
    trained = {Path(file).name for file in training_files}
    for name, labels in tests.items():
        if count := sum(Path(frame.file_name).name in trained for frame in labels.frames):
            logger.warning(
                "%d images of %s are named like labelled training images. If they are the same, "
                "its scores will be too high.",
                count,
                name,
            )


def _train_and_score(cfg: CfgNode, start: Weights, names: list[str], resume: bool) -> RunResult:
    domains = open_domains(cfg, names)
    if domains.deployed.pixel_range:
        logger.info("Mapping the values %s to 0 and 255.", domains.deployed.pixel_range)
    # Scoring maps images of more than 8 bits as training does.
    scoring = cfg.clone()
    scoring.SFOD.PIXEL_RANGE = domains.deployed.pixel_range
    tests = open_tests(scoring, names)
    if cfg.SFOD.LABELLED_TARGET:
        _warn_of_overlap(domains.loaders[0].files, tests)
    cfg.freeze()
    counts = {"labelled": domains.source, "unlabelled": domains.target}
    data = " and ".join(f"{len(loader)} {kind}" for kind, loader in counts.items() if loader)
    console.print(
        f"Method {cfg.SFOD.RECIPE or 'as configured'}: {count_steps(cfg, len(domains.deployed))} "
        f"steps on {data} images, on {cfg.MODEL.DEVICE}."
    )

    def score_curve(model: Predictor) -> dict[str, float]:
        """The main figures of each test set, for `TEST.EVAL_PERIOD`."""
        curve: dict[str, float] = {}
        for name, labels in tests.items():
            figures = score(scoring, model, labels, "Scoring")
            metrics = (x for x in SCORERS[labels.dataset.task].metrics if x in figures)
            curve |= {f"{name}/{metric}": figures[metric] for metric in metrics}
        return curve

    outcome = fit(cfg, start, names, domains, resume, score_curve)
    result = library_result(cfg) or outcome.weights.origin
    console.print(f"Model: {result}\nIt is {outcome.weights.selection}.")

    models = {"adapted": load_model(cfg, outcome.weights)}
    if start.trained:
        source = models["adapted"] if outcome.kept_source else load_model(cfg, start)
        models = {"source": source} | models
    classes, folder = or_numbers(cfg, names), Path(cfg.OUTPUT_DIR)
    with logging_to(folder):
        assessment = assess(scoring, outcome, start, models, tests, classes)
        summary = summarize(cfg, outcome, models, classes)
        if assessment.verdict and assessment.predictions and comm.is_main_process():
            summary.verdict = assessment.verdict
            summary.differences = differences(scoring, assessment.predictions, classes)
            summary.evidence = next(iter(assessment.evidence), None)
        results = publish(folder, assessment.results, summary)
    return RunResult(results, cfg, folder.absolute() / MODEL_FILE, assessment.verdict)
