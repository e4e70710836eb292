"""The file that a run continues from."""

import hashlib
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sfod.checkpoint.serialization import read_file
from sfod.config import shipped_value
from sfod.config.merge import flatten
from sfod.config.rescale import STRETCH
from sfod.data.loader import Loader
from sfod.errors import SfodError

logger = logging.getLogger(__name__)

RESUME_FILE = "resume.pth"
_CHECKED_FILES = 500  # whose whole content must be unchanged

# These may change between the parts of a run.
_FREE = (
    "SOLVER.MAX_ITER",
    "SFOD.EPOCHS",
    "SOLVER.CHECKPOINT_PERIOD",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",  # what it holds is compared instead
    "DATALOADER.NUM_WORKERS",
    "DATASETS.TEST",
    "DATASETS.TRAIN",  # likewise
    "SFOD.TARGET",  # likewise
    "TEST.EVAL_PERIOD",
    "SFOD.OPERATING_THRESHOLD",
    "SFOD.ACCUMULATE",
    "SFOD.FAST_KERNELS",
    "OUTPUT_DIR",
)


def describe(
    cfg: CfgNode, source: Loader | None, target: Loader | None, start: Mapping[str, Any] | None
) -> dict[str, str]:
    """What a resumed run must share with its first part: settings, images and first weights."""
    described = {
        key: str(list(value) if isinstance(value, tuple) else value)
        for key, value in flatten(cfg).items()
        if value is not None
    }
    for name, loader in {"source images": source, "target images": target}.items():
        if loader is not None:
            described[name] = f"{len(loader)} files with the checksum {_checksum(loader.files)}"
    digest = hashlib.sha256()
    for tensor in (start or {}).values():
        digest.update(tensor.float().contiguous().numpy().tobytes())
    return described | {"starting weights": digest.hexdigest()[:8]}


def _checksum(files: Sequence[str]) -> str:
    """Of every file's name and size, and of the content of evenly spaced ones."""
    digest, stride = hashlib.sha256(), math.ceil(len(files) / _CHECKED_FILES)
    for index, file in enumerate(files):
        digest.update(os.fsencode(os.path.basename(file)))
        with suppress(OSError):  # the loader reports unreadable files
            digest.update(str(os.path.getsize(file)).encode())
            if index % stride == 0:
                digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:8]


def _stretched(then: Mapping[str, str], now: Mapping[str, str], cfg: CfgNode) -> list[str]:
    """The keys whose change is the one that `SFOD.STRETCH` makes for the new `SOLVER.MAX_ITER`."""
    if not cfg.SFOD.STRETCH:
        return []
    old, new = (max(int(run["SOLVER.MAX_ITER"]), 1) for run in (then, now))
    steps, batch = (shipped_value(cfg, f"SOLVER.{x}") or 0 for x in ("MAX_ITER", "IMS_PER_BATCH"))
    recipe = steps * batch / cfg.SOLVER.IMS_PER_BATCH  # shorter runs are not stretched
    factors = (new / old, max(new, recipe) / max(old, recipe))
    return [
        key
        for key, stretch in STRETCH.items()
        if any(math.isclose(stretch(float(then[key]), n), float(now[key])) for n in factors)
    ]


def read_state(path: Path, now: Mapping[str, str], cfg: CfgNode) -> dict[str, Any]:
    """A resume file, if it belongs to the run with the config `cfg`, which `now` describes."""
    state = read_file(path)
    then = state["run"]
    changes = {
        key: f"{key} was {then.get(key, 'unset')}, and is now {now.get(key, 'unset')}"
        for key in sorted({*then, *now})
        if then.get(key) != now.get(key)
    }
    free = [*_FREE, *_stretched(then, now, cfg)]
    if barred := [text for key, text in changes.items() if key not in free]:
        advice = "Give the same settings, or start anew in another output folder."
        raise SfodError("\n".join([f"The run in {path.parent} differs:", *barred[:12], advice]))
    for text in changes.values():
        logger.warning("Resuming with a change: %s.", text)
    return state
