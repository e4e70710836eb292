"""Teachers' detections, kept in the user's cache folder under the content of each image."""

import hashlib
import logging

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from sfod.files import atomic_write, cache_folder
from sfod.methods.teachers.outside_teacher import Teacher, from_table

logger = logging.getLogger(__name__)


def cached_detections(teacher: Teacher, image: Tensor, file_name: str) -> Instances | None:
    """`teacher.detect(image, file_name)` on the CPU, computed once for an image's pixels."""
    settings = f"{teacher.fingerprint} {teacher.bfloat16} {list(image.shape)}"
    digest = hashlib.sha256(settings.encode())
    digest.update(image.contiguous().numpy().data)
    path = cache_folder() / "detections" / f"{digest.hexdigest()[:32]}.npy"
    size = (image.shape[1], image.shape[2])
    if teacher.fingerprint:
        try:
            return from_table(torch.from_numpy(np.load(path)), size)
        except (OSError, ValueError, EOFError):
            pass  # not cached yet, or damaged

    found = teacher.detect(image, file_name)
    if found is None:
        return None
    columns = [found.pred_boxes.tensor, found.scores[:, None], found.pred_classes[:, None]]
    table = torch.cat([column.float().cpu() for column in columns], dim=1)
    if teacher.fingerprint:
        try:
            with atomic_write(path) as file:
                np.save(file, table.numpy())
        except OSError as error:
            logger.info("Not caching detections in %s: %s", path.parent, error)
    return from_table(table, size)
