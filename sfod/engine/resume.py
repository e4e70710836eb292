"""The file that a run continues from."""

import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sfod.engine.weights import read_file
from sfod.errors import SfodError
from sfod.methods import Domains

logger = logging.getLogger(__name__)

RESUME_FILE = "resume.pth"

# These may change between the parts of a run.
_FREE = (
    "SOLVER.MAX_ITER",
    "SOLVER.CHECKPOINT_PERIOD",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",  # what it holds is compared instead
    "DATALOADER.NUM_WORKERS",
    "DATASETS.TEST",
    "DATASETS.TRAIN",  # likewise
    "SFOD.TARGET",  # likewise
    "SFOD.ACCUMULATE",
    "OUTPUT_DIR",
)
_STRETCHED = ("SOLVER.BASE_LR", "SFOD.EMA")  # with SFOD.STRETCH, these follow SOLVER.MAX_ITER


def describe(cfg: CfgNode, domains: Domains, start: Mapping[str, Any] | None) -> dict[str, str]:
    """What a resumed run must share with its first part: settings, images and first weights."""
    described = _flatten(cfg)
    for name, loader in {"source images": domains.source, "target images": domains.target}.items():
        if loader is not None:
            names = b"/".join(os.fsencode(os.path.basename(file)) for file in loader.files)
            described[name] = f"{len(loader)} files named {hashlib.sha256(names).hexdigest()[:8]}"
    digest = hashlib.sha256()
    for tensor in (start or {}).values():
        digest.update(tensor.float().contiguous().numpy().tobytes())
    return described | {"starting weights": digest.hexdigest()[:8]}


def _flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in node.items():
        if isinstance(value, Mapping) and value:
            flat.update(_flatten(value, f"{prefix}{key}."))
        elif value is not None:
            flat[f"{prefix}{key}"] = str(list(value) if isinstance(value, tuple) else value)
    return flat


def read_state(path: Path, now: Mapping[str, str]) -> dict[str, Any]:
    """A resume file, if it belongs to the run that `now` describes."""
    state = read_file(path)
    then = state["run"]
    changes = {
        key: f"{key} was {then.get(key, 'unset')}, and is now {now.get(key, 'unset')}"
        for key in sorted({*then, *now})
        if then.get(key) != now.get(key)
    }
    stretched = now["SFOD.STRETCH"] == "True" and "SOLVER.MAX_ITER" in changes
    free = _FREE + _STRETCHED * stretched
    if barred := [text for key, text in changes.items() if key not in free]:
        advice = "Give the same settings, or start anew in another output folder."
        raise SfodError("\n".join([f"The run in {path.parent} differs:", *barred[:12], advice]))
    for text in changes.values():
        logger.warning("Resuming with a change: %s.", text)
    return state
