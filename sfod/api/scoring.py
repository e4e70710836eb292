"""`sfod evaluate`."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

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
)
from sfod.api.publishing import publish
from sfod.checkpoint.weights import Weights, load_model
from sfod.config import data_config
from sfod.config.checks import check_inference_only, check_online
from sfod.config.merge import parse_pairs
from sfod.data.catalog import open_dataset
from sfod.data.classes import Labels, own_classes
from sfod.data.validation import check_labels
from sfod.engine.inference import Predictor, score
from sfod.engine.online import Online
from sfod.engine.output_folder import claim, logging_to, reporting
from sfod.errors import SfodError
from sfod.evaluation import DetectionScorer
from sfod.evaluation.prediction_files import read_predictions
from sfod.report.results import Results, entry


@reporting()
def evaluate(
    config_file: Config | None = None,
    weights: Model = None,
    dataset: Paths = (),
    output: Pathlike = "",
    *,
    model: Pathlike | None = None,
    predictions: Pathlike | None = None,
    classes: Sequence[str] | None = None,
    online: str = "",
    reset_every: int = 0,
    overrides: Overrides = (),
) -> Results:
    """Score a model on one or several labelled data sets, given by name or path.

    Args:
        model: as for `adapt`.
        predictions: a file of detections to score in place of a model.
        online: a method, such as "tent", that adapts to the images as they stream past.
        reset_every: with `online`, go back to the source model after this many batches.
    """
    if not (dataset and output):
        raise SfodError("Scoring needs a --dataset and an --output folder.")
    if predictions and config_file is None and weights is None and model is None:
        if online or reset_every:
            raise SfodError("--online and --reset-every need a model, not --predictions.")
        return _score_predictions(predictions, dataset, output, classes, overrides)
    if predictions or (weights is None and model is None and not isinstance(config_file, CfgNode)):
        raise SfodError("Give either --config-file and --weights, or --model, or --predictions.")
    if reset_every and not online:
        raise SfodError("--reset-every would have no effect without --online.")
    settings = pairs(
        overrides,
        classes,
        OUTPUT_DIR=output,
        DATASETS__TEST=as_list(dataset),
    )
    cfg, loaded, names = open_model(config_file, online, settings, weights, model)
    if online:
        check_online(cfg, parse_pairs(settings))
    else:
        check_inference_only(parse_pairs(settings))
    return score_weights(cfg, loaded, names, bool(online), reset_every)


def score_weights(
    cfg: CfgNode,
    weights: Weights,
    classes: Sequence[str],
    online: bool = False,
    reset_every: int = 0,
) -> Results:
    """Score weights on `DATASETS.TEST`, and record that in `OUTPUT_DIR`."""
    folder, results = Path(cfg.OUTPUT_DIR), {}
    with claim(folder):
        tests = open_tests(cfg, classes)
        predictor: Predictor = (
            Online(cfg, reset_every, weights) if online else load_model(cfg, weights)
        )
        selection = f"adapting online by {cfg.SFOD.RECIPE}" if online else weights.selection
        with logging_to(folder):
            for name, labels in tests.items():
                if isinstance(predictor, Online):
                    predictor.reset()
                figures = score(cfg, predictor, labels, "Scoring")
                results[name] = entry(cfg, labels, figures, weights.origin, selection)
            return publish(folder, results)


def _score_predictions(
    predictions: Pathlike,
    dataset: Paths,
    output: Pathlike,
    classes: Sequence[str] | None = None,
    overrides: Overrides = (),
) -> Results:
    """Score a file of detections, in `classes` or else all of the data set's. The images need not
    be there."""
    name, *others = as_list(dataset) or [""]
    if others:
        raise SfodError("A file of predictions is scored on one --dataset.")
    cfg = data_config(pairs(overrides, classes))
    opened = open_dataset(name, arguments=cfg.SFOD.DATASETS)
    labels = Labels(opened, cfg.SFOD.CLASSES or own_classes(opened), cfg.SFOD.CLASS_MAP)
    check_labels(opened, labels.frames, need_images=False)
    labels.require_objects()
    figures = DetectionScorer(labels).score(read_predictions(Path(predictions), labels))
    with claim(Path(output)), logging_to(Path(output)):
        result = entry(None, labels, figures, str(predictions), "a file of detections")
        return publish(Path(output), {name: result})
