"""`sfod suggest`."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from detectron2.structures import Instances
from torchvision.ops import nms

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
from sfod.api.teacher_option import teacher_settings
from sfod.checkpoint.class_names import class_names
from sfod.checkpoint.weights import load_model
from sfod.config.checks import check_labelling_only
from sfod.config.merge import parse_pairs
from sfod.data.images import image_size
from sfod.data.loader import fit_to
from sfod.engine.output_folder import claim, logging_to, reporting
from sfod.engine.run import build_learner
from sfod.errors import SfodError
from sfod.evaluation import Detections
from sfod.evaluation.prediction_files import write_coco
from sfod.methods import Consensus, build_method, open_domains
from sfod.methods.active_learning import suggest_images
from sfod.progress import console

_PREFILL_SCORE = 0.3
_SAME_OBJECT_IOU = 0.7  # of two boxes of different classes


@reporting()
def suggest(
    config_file: Config | None = None,
    weights: Model = None,
    images: Paths = (),
    count: int = 0,
    output: Pathlike = "",
    *,
    model: Pathlike | None = None,
    classes: Sequence[str] | None = None,
    teacher: Paths | None = None,
    overrides: Overrides = (),
) -> Path:
    """Copy the `count` images most worth labelling to `output/images`.

    Args:
        model, teacher: as for `adapt`.

    Returns:
        `output/labels.json`, a COCO file of the teachers' boxes on them, to be corrected.
    """
    require_options(images=images, output=output)
    settings = pairs(overrides, classes, OUTPUT_DIR=output, SFOD__TARGET=as_list(images))
    settings += teacher_settings(teacher, "default", settings)
    cfg, start, names = open_model(config_file, "default", settings, weights, model)
    check_labelling_only(parse_pairs(settings))
    names = names or class_names(cfg, start, [], required=True)
    folder = Path(output)
    if any(folder.resolve().is_relative_to(Path(name).resolve()) for name in cfg.SFOD.TARGET):
        raise SfodError("The copies would land among the target images. Use another output folder.")

    with claim(folder), TemporaryDirectory() as scratch:
        for path in (folder / "labels.json", folder / "images"):
            if path.exists():
                raise SfodError(f"{path} already exists. Use another output folder.")
        cfg.OUTPUT_DIR = scratch  # for the frames of videos, of which only the chosen are kept
        domains = open_domains(cfg, names)
        files = domains.deployed.files
        if not 1 <= count <= len(files):
            raise SfodError(f"--count must lie between 1 and the number of images, {len(files)}.")
        learner = build_learner(cfg, load_model(cfg, start))
        method = build_method(cfg, domains)
        assert isinstance(method, Consensus)
        method.check(learner)
        with logging_to(folder):
            method.prepare(learner, start.source_statistics)
            chosen = suggest_images(method, learner, count)
            path = _write(folder, {files[index]: found for index, found in chosen.items()}, names)
    if len(chosen) < count:
        console.print(f"Only {len(chosen)} of the images searched are readable and distinct.")
    console.print(
        f"{len(chosen)} images to label: {folder / 'images'}\n"
        f"Their boxes are model-labelled. Correct them and add the missing ones in {path}.\n"
        f"Then give that file to `sfod adapt --labels`."
    )
    return path


def _write(folder: Path, chosen: Mapping[str, Instances], classes: Sequence[str]) -> Path:
    entries, boxes = [], []
    (folder / "images").mkdir()
    for rank, (file, found) in enumerate(chosen.items(), 1):
        copy = folder / "images" / Path(file).name
        if copy.exists():  # images in different folders may share a name
            copy = copy.with_stem(f"{copy.stem}_{rank}")
        shutil.copyfile(file, copy)
        height, width = image_size(file)
        entries.append({"file_name": copy.name, "height": height, "width": width})
        found = fit_to(found[found.scores >= _PREFILL_SCORE], (height, width), [])
        found = found[nms(found.pred_boxes.tensor, found.scores, _SAME_OBJECT_IOU)]
        boxes.append(Detections.of({"instances": found}))
    write_coco(folder / "labels.json", entries, boxes, classes, as_labels=True)
    return folder / "labels.json"
