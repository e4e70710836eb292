"""Naming the model files that sfod cannot adapt, before they are mistaken for damaged ones."""

import re
import zipfile
from pathlib import Path

from sfod.errors import SfodError

_BY_SUFFIX = {
    ".onnx": "an ONNX",
    ".engine": "a TensorRT",
    ".tflite": "a TensorFlow Lite",
    ".pb": "a TensorFlow",
    ".h5": "a Keras",
    ".keras": "a Keras",
    ".weights": "a Darknet",
}
_BY_PICKLE = {  # what the pickle inside the file names
    rb"ultralytics\.nn|models\.yolo\n": "an Ultralytics",
    rb"mmengine\.|mmdet_version": "an MMDetection",
    rb"__torch__[.\n]": "a TorchScript",
}


def _kind(path: Path) -> str | None:
    if path.suffix in _BY_SUFFIX or not zipfile.is_zipfile(path):
        return _BY_SUFFIX.get(path.suffix)
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            text = archive.read(names[0]) if names else b""
    except zipfile.BadZipFile:
        return None  # loading it will say that it is damaged
    return next((kind for pattern, kind in _BY_PICKLE.items() if re.search(pattern, text)), None)


def refuse_unsupported(path: Path) -> None:
    """Raise if `path` is a folder, or a model of a library that sfod has no adapter for."""
    if path.is_dir():
        raise SfodError(f"{path} is a folder. If it is a Hugging Face model, give it as --model.")
    if kind := _kind(path):
        raise SfodError(
            f"{path} is {kind} model, which sfod cannot adapt. It takes the detectors of "
            f"detectron2, torchvision and Hugging Face.\nThis one can still teach one of those: "
            f"save its predictions on your images as COCO JSON, and give that file as --teacher."
        )
