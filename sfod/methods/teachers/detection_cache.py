"""Teachers' detections, kept in the user's cache folder under the content of each image."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from sfod.files import atomic_write, cache_folder
from sfod.methods.teachers.outside_teacher import Teacher, from_table

logger = logging.getLogger(__name__)


def _path(teacher: Teacher, image: Tensor) -> Path | None:
    """Where a teacher's detections on an image are cached, if they may be."""
    if not teacher.fingerprint:
        return None
    settings = f"{teacher.fingerprint} {teacher.bfloat16} {list(image.shape)}"
    digest = hashlib.sha256(settings.encode())
    digest.update(image.contiguous().numpy().data)
    return cache_folder() / "detections" / f"{digest.hexdigest()[:32]}.npy"


def _read(path: Path) -> Tensor | None:
    try:
        return torch.from_numpy(np.load(path))
    except (OSError, ValueError, EOFError):
        return None  # not cached yet, or damaged


def _write(path: Path, table: Tensor) -> None:
    try:
        with atomic_write(path) as file:
            np.save(file, table.numpy())
    except OSError as error:
        logger.info("Not caching detections in %s: %s", path.parent, error)


def _as_table(found: Instances) -> Tensor:
    columns = [found.pred_boxes.tensor, found.scores[:, None], found.pred_classes[:, None]]
    return torch.cat([column.float().cpu() for column in columns], dim=1)


def cached_detections(
    teacher: Teacher, images: Sequence[Tensor], file_names: Sequence[str]
) -> list[Instances | None]:
    """A teacher's detections on each image, on the CPU, computed once for an image's pixels."""
    paths = [_path(teacher, image) for image in images]
    tables = [None if path is None else _read(path) for path in paths]
    if missing := [i for i, table in enumerate(tables) if table is None]:
        answers = teacher.detect_batch(
            [images[i] for i in missing], [file_names[i] for i in missing]
        )
        for i, found in zip(missing, answers, strict=True):
            if found is not None:
                tables[i] = table = _as_table(found)
                if path := paths[i]:
                    _write(path, table)
    return [
        None if table is None else from_table(table, (image.shape[1], image.shape[2]))
        for image, table in zip(images, tables)
    ]
