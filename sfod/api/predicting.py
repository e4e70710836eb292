"""`sfod predict`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from os.path import commonpath, normpath, relpath
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sfod.api.inputs import (
    Config,
    Model,
    Overrides,
    Pathlike,
    Paths,
    as_list,
    open_model,
    pairs,
    require_options,
)
from sfod.checkpoint.class_names import or_numbers
from sfod.checkpoint.weights import load_model
from sfod.config.checks import check_inference_only
from sfod.config.merge import parse_pairs
from sfod.data.catalog import find_path
from sfod.data.footage import list_footage, open_clips
from sfod.data.images import image_size, pixel_range_of, read_image
from sfod.data.video import Clip, DamagedVideo, is_video, writing_video
from sfod.engine.inference import Predictor, outputs, video_outputs
from sfod.engine.output_folder import claim, logging_to, reporting
from sfod.errors import SfodError
from sfod.evaluation import Detections
from sfod.evaluation.prediction_files import write_coco
from sfod.modeling.build import adapter_for
from sfod.progress import console
from sfod.report.drawing import draw_boxes

logger = logging.getLogger(__name__)

Predicted = tuple[dict[str, Any], Detections]  # an entry of COCO's `images`, and its boxes


@reporting()
def predict(
    config_file: Config | None = None,
    weights: Model = None,
    images: Paths = (),
    output: Pathlike = "",
    *,
    model: Pathlike | None = None,
    classes: Sequence[str] | None = None,
    draw: bool = True,
    overrides: Overrides = (),
) -> Path:
    """Write a detector's boxes on stills and on every frame of videos to `output/predictions.json`.

    With `draw`, they are drawn under `output/images` and `output/videos` too.
    """
    require_options(images=images, output=output)
    settings = pairs(overrides, classes, OUTPUT_DIR=output)
    cfg, loaded, names = open_model(config_file, "", settings, weights, model, for_display=True)
    check_inference_only(parse_pairs(settings), scores=False)
    if adapter_for(cfg).task != "detection":
        raise SfodError(f"predict writes boxes, and this model does {adapter_for(cfg).task}.")
    path, names = Path(output, "predictions.json"), or_numbers(cfg, names)
    sources = [find_path(name) for name in as_list(images) or ()]
    drawings = path.parent.resolve() if draw else None
    with claim(path.parent):
        if path.exists():
            raise SfodError(f"{path} already exists. Use another output folder.")
        footage = _name_footage(sources, drawings)
        stills = {str(file): name for file, name in footage.items() if not is_video(file)}
        for still in stills:
            image_size(still)  # most unreadable files fail here, before the slow part
        cfg.SFOD.PIXEL_RANGE = pixel_range_of(list(stills), cfg.SFOD.PIXEL_RANGE)
        clips = open_clips([file for file in footage if is_video(file)])
        if not (stills or clips):
            raise SfodError("None of the videos can be read.")
        detector = load_model(cfg, loaded)
        with logging_to(path.parent):
            predicted = list(_on_stills(cfg, detector, stills, names, drawings))
            for clip in clips:
                try:
                    predicted += list(
                        _on_clip(cfg, detector, clip, footage[clip.path], names, drawings)
                    )
                except DamagedVideo as error:
                    logger.warning("%s Skipping it.", error)
        if not predicted:
            raise SfodError("None of the videos can be read.")
        write_coco(path, [entry for entry, _ in predicted], [x for _, x in predicted], names)
    count = sum(len(found.scores) for _, found in predicted)
    console.print(f"{count} boxes in {len(predicted)} images: {path}")
    for kind, present in {"images": stills, "videos": clips}.items():
        if drawings and present:
            console.print(f"Drawn: {drawings / kind}")
    return path


def _name_footage(sources: Sequence[Path], drawings: Path | None) -> dict[Path, str]:
    """Each file, with its path below the deepest folder that holds all the `sources`."""
    if not sources:
        raise SfodError("There are no --images.")
    folders = [Path(normpath(x if x.is_dir() else x.parent)) for x in sources]
    for source, kind in product(filter(Path.is_dir, sources), ("images", "videos")):
        if drawings and (drawings / kind).is_relative_to(source.resolve()):
            raise SfodError(
                f"The drawings would land among the images in {source}. Use another output folder."
            )
    root = commonpath(folders)
    files = (file for source in sources for file in list_footage(source))
    return {file: Path(relpath(file, root)).as_posix() for file in files}


def _on_stills(
    cfg: CfgNode,
    model: Predictor,
    stills: dict[str, str],
    classes: Sequence[str],
    drawings: Path | None,
) -> Iterator[Predicted]:
    for record, result in outputs(cfg, model, list(stills), "Predicting"):
        name, found = stills[record["file_name"]], Detections.of(result)
        yield {"file_name": name, "height": record["height"], "width": record["width"]}, found
        if drawings:  # a.png becomes a.png.jpg, so that it cannot meet a.jpg
            path = drawings / "images" / f"{name}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            image = read_image(record["file_name"], cfg.SFOD.PIXEL_RANGE)
            draw_boxes(image, found, classes).save(path, quality=90)


def _on_clip(
    cfg: CfgNode,
    model: Predictor,
    clip: Clip,
    name: str,
    classes: Sequence[str],
    drawings: Path | None,
) -> Iterator[Predicted]:
    with ExitStack() as stack:
        if drawings:
            append = stack.enter_context(writing_video(drawings / f"videos/{name}.mp4", clip.rate))
        for record, result in video_outputs(cfg, model, clip):
            found, entry = Detections.of(result), {"file_name": f"{name}#{record['frame']}"}
            entry |= {key: record[key] for key in ("height", "width", "frame", "second")}
            yield entry | {"video": name}, found
            if drawings:
                append(np.asarray(draw_boxes(record["original"], found, classes)))
