"""`sfod evaluate` and `sfod predict`."""

import json
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from sfod.api.common import Overrides, Pathlike, open_model, open_tests, pairs, publish
from sfod.data.catalog import find_path, open_dataset
from sfod.data.classes import Labels
from sfod.data.images import image_size, list_images, read_image
from sfod.engine.class_names import or_numbers
from sfod.engine.inference import Predictor, outputs, score
from sfod.engine.online import Online
from sfod.engine.runtime import logging_to
from sfod.engine.weights import Weights, load_model
from sfod.errors import SfodError
from sfod.evaluation import Detections, DetectionScorer
from sfod.evaluation.prediction_files import as_coco, read_predictions
from sfod.files import write_text
from sfod.modeling.plain import adapter_for
from sfod.progress import console
from sfod.report.drawing import draw_boxes
from sfod.report.results import Results, entry


def evaluate(
    config_file: Pathlike,
    weights: Pathlike,
    dataset: Pathlike,
    output: Pathlike,
    *,
    classes: Sequence[str] | None = None,
    online: str = "",
    reset_every: int = 0,
    overrides: Overrides = (),
) -> Results:
    """Score a model on a labelled data set, given by name or path.

    Args:
        online: a method, such as "tent", that adapts to the images as they stream past.
        reset_every: with `online`, go back to the source model after this many batches.
    """
    settings = pairs(
        overrides, classes, MODEL__WEIGHTS=weights, OUTPUT_DIR=output, DATASETS__TEST=[str(dataset)]
    )
    return score_weights(*open_model(config_file, online, settings), bool(online), reset_every)


def score_weights(
    cfg: CfgNode,
    weights: Weights,
    classes: Sequence[str],
    online: bool = False,
    reset_every: int = 0,
) -> Results:
    """Score weights on `DATASETS.TEST`, and record that in `OUTPUT_DIR`."""
    tests, results = open_tests(cfg, classes), {}
    predictor: Predictor = Online(cfg, reset_every) if online else load_model(cfg, weights)
    selection = f"adapting online by {cfg.SFOD.RECIPE}" if online else weights.selection
    with logging_to(Path(cfg.OUTPUT_DIR)):
        for name, labels in tests.items():
            figures = score(cfg, predictor, labels, "Scoring")
            results[name] = entry(cfg, labels, figures, weights.origin, selection)
        return publish(Path(cfg.OUTPUT_DIR), results)


def score_predictions(
    predictions: Pathlike, dataset: Pathlike, output: Pathlike, classes: Sequence[str] | None = None
) -> Results:
    """Score a file of detections, in `classes` or else all of the data set's. No image is read."""
    opened = open_dataset(str(dataset))
    names = (
        classes or opened.classes or sorted({n for frame in opened.frames() for n in frame.names})
    )
    labels = Labels(opened, names)
    figures = DetectionScorer(labels).score(read_predictions(Path(predictions), labels))
    with logging_to(Path(output)):
        result = entry(None, labels, figures, str(predictions), "a file of detections")
        return publish(Path(output), {str(dataset): result})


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
    cfg, loaded, names = open_model(
        config_file, "", pairs(overrides, classes, MODEL__WEIGHTS=weights)
    )
    if adapter_for(cfg).task != "detection":
        raise SfodError(f"predict writes boxes, and this model does {adapter_for(cfg).task}.")
    source, path = find_path(str(images)), Path(output, "predictions.json")
    drawings = path.parent.absolute() / "images"
    if path.exists():
        raise SfodError(f"{path} already exists. Use another output folder.")
    files, root = list_images(source), source if source.is_dir() else source.parent
    if draw and (drawings.resolve().is_relative_to(root.resolve()) and source.is_dir()):
        raise SfodError(
            f"The drawings would land among the images in {root}. Use another output folder."
        )
    for file in files:
        image_size(file)  # most unreadable files fail here, before the slow part
    model, names = load_model(cfg, loaded), or_numbers(cfg, names)
    entries, found = [], []
    with logging_to(path.parent):
        for record, result in outputs(cfg, model, [str(file) for file in files], "Predicting"):
            name = Path(record["file_name"]).relative_to(root)
            entries.append(
                {"file_name": name.as_posix(), "height": record["height"], "width": record["width"]}
            )
            found.append(Detections.of(result))
            if draw:  # a.png becomes a.png.jpg, so that it cannot meet a.jpg
                drawing = drawings / f"{name}.jpg"
                drawing.parent.mkdir(parents=True, exist_ok=True)
                draw_boxes(read_image(record["file_name"]), found[-1], names).save(
                    drawing, quality=90
                )
    write_text(path, json.dumps(as_coco(entries, found, names)))
    count = sum(len(detections.scores) for detections in found)
    console.print(f"{count} boxes in {len(files)} images: {path}" + f"\nDrawn: {drawings}" * draw)
    return path
