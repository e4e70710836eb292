"""`sfod export`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sfod.api.inputs import Config, Model, Overrides, Pathlike, open_model, pairs, require_options
from sfod.checkpoint.class_names import or_numbers
from sfod.checkpoint.weights import Weights, load_model
from sfod.config.checks import SCORE_THRESHOLDS, check_inference_only
from sfod.config.merge import merge, parse_pairs
from sfod.data.loader import image_format
from sfod.deployment.formats import FORMATS, Format, TensorDetector
from sfod.deployment.own_library import library_result
from sfod.deployment.verification import probe_images, verify
from sfod.engine.output_folder import claim, reporting
from sfod.engine.run import MODEL_FILE
from sfod.errors import SfodError, nearest
from sfod.files import atomic_write, read_json, write_text
from sfod.modeling.adapters import huggingface_files
from sfod.modeling.build import adapter_for, build_stock
from sfod.progress import console
from sfod.verdict import VERDICT_FILE

DESCRIPTION_FILE = "model.json"
_MIN_COMPARED = 10  # boxes


@reporting()
def export(
    config_file: Config | None = None,
    weights: Model = None,
    format: str = "",
    output: Pathlike = "",
    *,
    model: Pathlike | None = None,
    classes: Sequence[str] | None = None,
    overrides: Overrides = (),
) -> Path:
    """Write a detector as `output/model.onnx` or `output/model.ts`, and return that path.

    The file is first checked against the PyTorch model. `output/model.json` describes its input,
    and holds the classes and any thresholds of the run that made the weights.

    Args:
        format: "onnx" or "torchscript".
    """
    require_options(format=format, output=output)
    if format not in FORMATS:
        raise SfodError(f"Unknown format '{format}'. {nearest(format, FORMATS)}")
    settings = pairs(overrides, classes, OUTPUT_DIR=output, MODEL__DEVICE="cpu")
    check_inference_only(parse_pairs(settings), scores=False)
    cfg, loaded, names = open_model(config_file, "", settings, weights, model)
    if adapter_for(cfg).task != "detection" or loaded.layers:
        raise SfodError("Only a plain detector can be exported, without layers of the catalogue.")
    path, description = Path(output, FORMATS[format].file_name), _describe(cfg, loaded, names)
    with claim(path.parent):
        described = path.with_name(DESCRIPTION_FILE)  # which both formats of one model share
        if path.exists() or (described.exists() and read_json(described) != description):
            raise SfodError(f"{path.parent} already holds an export. Use another output folder.")
        content, compared = _convert(cfg, loaded, FORMATS[format])
        if compared < _MIN_COMPARED:  # so look at the boxes that score too low to be given out
            every_box = cfg.clone()
            for key in SCORE_THRESHOLDS:
                merge(every_box, parse_pairs([key, 0.0])[0])
            _, compared = _convert(every_box, loaded, FORMATS[format])
        write_text(described, json.dumps(description, indent=1, ensure_ascii=False) + "\n")
        with atomic_write(path) as file:
            file.write(content)
    console.print(
        f"Exported: {path}\nIt matches the PyTorch model on images of two sizes ({compared} boxes)."
        f"\nIts input, classes and thresholds: {described}"
    )
    return path


def _convert(cfg: CfgNode, weights: Weights, format: Format) -> tuple[bytes, int]:
    """The file's content, and on how many boxes it was verified."""
    state = load_model(cfg, weights).state_dict()
    model = build_stock(cfg)
    model.load_state_dict(state)
    traced_on, *others = probe_images(cfg)
    try:
        content = format.convert(TensorDetector(model).eval(), traced_on)
        return content, verify(model, format.open(content), others)
    except SfodError:
        raise
    except Exception as error:  # the tracers and onnxruntime share no narrower class
        reason = str(error).strip().partition("\n")[0]
        raise SfodError(f"This model cannot become {format.file_name}: {reason}") from error


def _describe(cfg: CfgNode, weights: Weights, names: Sequence[str]) -> dict[str, Any]:
    origin = Path(weights.origin.removeprefix(huggingface_files.SCHEME)).expanduser()
    verdict, thresholds = origin.parent / VERDICT_FILE, {}
    results = [MODEL_FILE, (library_result(cfg) or Path(MODEL_FILE)).name]
    if origin.name in results and verdict.exists():
        thresholds = read_json(verdict)["thresholds"]
    classes = or_numbers(cfg, names)
    if thresholds:  # by position, since the classes may have got their names since
        thresholds = dict(zip(classes, thresholds.values(), strict=True))
    return {
        "weights": weights.origin,
        "channels": image_format(cfg),
        "short_side": cfg.INPUT.MIN_SIZE_TEST,
        "max_long_side": cfg.INPUT.MAX_SIZE_TEST,
        "pixel_range": cfg.SFOD.PIXEL_RANGE,
        "classes": classes,
        "thresholds": thresholds or dict.fromkeys(classes, cfg.SFOD.OPERATING_THRESHOLD),
        "format_version": 1,
    }
