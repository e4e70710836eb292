"""A file of another model's predictions as a teacher."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from detectron2.structures import Instances
from torch import Tensor

from sfod.errors import SfodError
from sfod.evaluation.prediction_files import read_predictions_by_file
from sfod.methods.teachers.outside_teacher import Teacher, from_table
from sfod.registry import TEACHERS

logger = logging.getLogger(__name__)


@TEACHERS.register("predictions")
class PredictionsTeacher(Teacher):
    """Detections with scores, in COCO JSON as `sfod predict` writes it or in Scalabel JSON.

    Images are matched by file name. The teacher has no opinion on those that the file leaves out.

    Args:
        target_files: the images that the run adapts to.
    """

    def __init__(self, target_files: Sequence[str], file: str) -> None:
        self.name = str(file)
        self.classes, self.tables = read_predictions_by_file(Path(file).expanduser(), target_files)
        if not self.classes:
            raise SfodError(
                f"{file} has no detection on any target image, such as {target_files[0]}."
            )
        if not all(((x[:, 4] >= 0) & (x[:, 4] <= 1)).all() for x in self.tables.values()):
            raise SfodError(f"The scores in {file} must lie between 0 and 1.")
        if missing := len(set(target_files)) - len(self.tables):
            logger.warning("%s leaves out %d target images, and has no vote there.", file, missing)

    def detect(self, image: Tensor, file_name: str) -> Instances | None:
        if file_name not in self.tables:
            return None
        return from_table(torch.tensor(self.tables[file_name]), (image.shape[1], image.shape[2]))
