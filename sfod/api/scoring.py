"""`sfod evaluate` and `sfod predict`."""

import json
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from sfod.api.inputs import Overrides, Pathlike, Paths, as_list, open_model, open_tests, pairs
from sfod.api.publishing import publish
from sfod.checkpoint.class_names import or_numbers
from sfod.checkpoint.weights import Weights, load_model
from sfod.config import data_config
from sfod.config.checks import check_inference_only, check_online
from sfod.config.merge import parse_pairs
from sfod.data.catalog import find_path, open_dataset
from sfod.data.classes import Labels, own_classes
from sfod.data.images import image_size, list_images, pixel_range_of, read_image
from sfod.data.validation import check_labels
from sfod.engine.inference import Predictor, outputs, score
from sfod.engine.online import Online
from sfod.engine.output_folder import claim, logging_to, reporting
from sfod.errors import SfodError
from sfod.evaluation import Detections, DetectionScorer
from sfod.evaluation.prediction_files import as_coco, read_predictions
from sfod.files import write_text
from sfod.modeling.build import adapter_for
from sfod.progress import console
from sfod.report.drawing import draw_boxes
from sfod.report.results import Results, entry


@reporting()
def evaluate(
    config_file: Pathlike,
    weights: Pathlike,
    dataset: Paths,
    output: Pathlike,
    *,
    classes: Sequence[str] | None = None,
    online: str = "",
    reset_every: int = 0,
    overrides: Overrides = (),
) -> Results:
    """Score a model on one or several labelled data sets, given by name or path.

    Args:
        online: a method, such as "tent", that adapts to the images as they stream past.
        reset_every: with `online`, go back to the source model after this many batches.
    """
    if reset_every and not online:
        raise SfodError("--reset-every would have no effect without --online.")
    settings = pairs(
        overrides,
        classes,
        MODEL__WEIGHTS=weights,
        OUTPUT_DIR=output,
        DATASETS__TEST=as_list(dataset),
    )
    cfg, loaded, names = open_model(config_file, online, settings)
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
        predictor: Predictor = Online(cfg, reset_every) if online else load_model(cfg, weights)
        selection = f"adapting online by {cfg.SFOD.RECIPE}" if online else weights.selection
        with logging_to(folder):
            for name, labels in tests.items():
                if isinstance(predictor, Online):
                    predictor.reset()
                figures = score(cfg, predictor, labels, "Scoring")
                results[name] = entry(cfg, labels, figures, weights.origin, selection)
            return publish(folder, results)


@reporting()
def score_predictions(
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


@reporting()
def predict(
    config_file: Pathlike,
    weights: Pathlike,
    images: Pathlike,
    output: Pathlike,
    *,
    classes: Sequence[str] | None = None,
    draw: bool = True,
    overrides: Overrides = (),
) -> Path:
    """Write a detector's boxes to `output/predictions.json`, and drawn under `output/images`."""
    settings = pairs(overrides, classes, MODEL__WEIGHTS=weights, OUTPUT_DIR=output)
    cfg, loaded, names = open_model(config_file, "", settings, for_display=True)
    check_inference_only(parse_pairs(settings), scores=False)
    if adapter_for(cfg).task != "detection":
        raise SfodError(f"predict writes boxes, and this model does {adapter_for(cfg).task}.")
    with claim(Path(output)):
        return _predict(cfg, loaded, or_numbers(cfg, names), find_path(str(images)), draw)


def _predict(cfg: CfgNode, weights: Weights, names: list[str], source: Path, draw: bool) -> Path:
    path = Path(cfg.OUTPUT_DIR, "predictions.json")
    drawings = path.parent.absolute() / "images"
    if path.exists():
        raise SfodError(f"{path} already exists. Use another output folder.")
    files = [str(file) for file in list_images(source)]
    root = source if source.is_dir() else source.parent
    if draw and source.is_dir() and drawings.resolve().is_relative_to(root.resolve()):
        raise SfodError(
            f"The drawings would land among the images in {root}. Use another output folder."
        )
    for file in files:
        image_size(file)  # most unreadable files fail here, before the slow part
    cfg.SFOD.PIXEL_RANGE = pixel_range_of(files, cfg.SFOD.PIXEL_RANGE)
    model, entries, found = load_model(cfg, weights), [], []
    with logging_to(path.parent):
        for record, result in outputs(cfg, model, files, "Predicting"):
            name = Path(record["file_name"]).relative_to(root)
            entries.append(
                {"file_name": name.as_posix(), "height": record["height"], "width": record["width"]}
            )
            found.append(Detections.of(result))
            if draw:  # a.png becomes a.png.jpg, so that it cannot meet a.jpg
                drawing = drawings / f"{name}.jpg"
                drawing.parent.mkdir(parents=True, exist_ok=True)
                image = read_image(record["file_name"], cfg.SFOD.PIXEL_RANGE)
                draw_boxes(image, found[-1], names).save(drawing, quality=90)
    write_text(path, json.dumps(as_coco(entries, found, names)))
    count = sum(len(detections.scores) for detections in found)
    console.print(f"{count} boxes in {len(files)} images: {path}")
    if draw:
        console.print(f"Drawn: {drawings}")
    return path
