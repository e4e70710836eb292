"""detectron2's model zoo. Its own module for that needs `pkg_resources`, which is gone from
setuptools, so the table of weights is read from that module's text."""

import re
from pathlib import Path

import detectron2

from sfod.errors import SfodError, nearest

_FOLDER = Path(detectron2.__file__).with_name("model_zoo")


def _weights() -> dict[str, str]:
    table = (_FOLDER / "model_zoo.py").read_text(encoding="utf-8")
    return dict(re.findall(r'"([^"]+)": "(\d+/[^"]+\.pkl)"', table))


def in_zoo_folder(name: str) -> bool:
    """Whether a name starts like one of the zoo's, as "COCO-Detection/..." does."""
    return name.partition("/")[0] in {known.partition("/")[0] for known in _weights()}


def find_in_zoo(name: str) -> tuple[Path, str]:
    """A model's config file and the address of its weights, by a name such as
    "COCO-Detection/faster_rcnn_R_50_FPN_3x"."""
    name, weights = name.removesuffix(".yaml").removesuffix(".py"), _weights()
    if name not in weights:
        raise SfodError(f"detectron2's model zoo has no '{name}'. {nearest(name, weights)}")
    config = _FOLDER / "configs" / f"{name}.yaml"
    if not config.exists():
        config = config.with_suffix(".py")
    return config, f"detectron2://{name}/{weights[name]}"
