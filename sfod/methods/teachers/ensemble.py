"""A run's outside teachers, and their vote on an image."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import nn

from sfod.data.haze import dehaze
from sfod.data.images import read_image
from sfod.data.loader import Input, Loader, batched, fit_to
from sfod.errors import SfodError, some
from sfod.methods.teachers.class_matching import match_by_name, match_by_overlap, translate
from sfod.methods.teachers.detection_cache import cached_detections
from sfod.methods.teachers.outside_teacher import Teacher, TeacherUnavailable
from sfod.methods.teachers.weighting import (
    count_missed,
    estimate_weights,
    fit_weights,
    fuse_weighted,
)
from sfod.modeling.fast.precision import precision
from sfod.progress import track
from sfod.registry import TEACHERS

logger = logging.getLogger(__name__)


@dataclass
class Calibration:
    """How one teacher votes on this target.

    Attributes:
        dehazes: whether it sees dehazed images.
        matches: its class -> the user's.
        by_overlap: those of its classes that were not matched by name.
        weights: its fraction of a vote with the detector, for each of the user's classes.
        added: for each of them, its confident boxes on the sample that the detector had missed.
    """

    fingerprint: str
    dehazes: bool = False
    matches: dict[int, int] = field(default_factory=dict)
    by_overlap: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    added: list[int] = field(default_factory=list)


class OutsideTeachers(nn.Module):
    """The other detectors among `SFOD.TEACHERS`. Their calibration is saved with the run.

    Args:
        named: each teacher's registered name and arguments.
        classes: the user's class names; empty if they are unknown.
    """

    def __init__(
        self,
        cfg: CfgNode,
        named: Mapping[str, Mapping[str, Any]],
        target: Loader,
        classes: Sequence[str],
        num_classes: int,
        student: nn.Module,
    ) -> None:
        super().__init__()
        self.classes, self.num_classes, self.pixel_range = classes, num_classes, target.pixel_range
        self.teachers: dict[str, Teacher] = {}
        offered = {
            "device": cfg.MODEL.DEVICE,
            "bfloat16": precision(cfg) == "bfloat16",
            "fast_kernels": cfg.SFOD.FAST_KERNELS,
            "target_files": target.files,
            "student": student,
        }
        for kind, arguments in named.items():
            failure = ""
            try:
                self.teachers[kind] = TEACHERS.build(kind, arguments, **offered)
            except TeacherUnavailable as error:
                failure = str(error)
            if failure := max(comm.all_gather(failure)):  # every process has the same teachers
                self.teachers.pop(kind, None)
                logger.warning("%s\nGoing on without that teacher.", failure)
        self.calibrations = {kind: Calibration(x.fingerprint) for kind, x in self.teachers.items()}

    def get_extra_state(self) -> dict[str, Any]:
        return {kind: asdict(calibration) for kind, calibration in self.calibrations.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.calibrations = {kind: Calibration(**stored) for kind, stored in state.items()}
        for kind, calibration in self.calibrations.items():
            if kind not in self.teachers:
                raise SfodError(f"The run's teacher '{kind}' is needed to resume it.")
            if self.teachers[kind].fingerprint != calibration.fingerprint:
                raise SfodError(f"The teacher {self.teachers[kind].name} has since changed.")
        self.teachers = {kind: self.teachers[kind] for kind in self.calibrations}

    def _detect(self, kind: str, records: Iterable[Input]) -> Iterator[Instances | None]:
        """A teacher's detections in its own classes, in the pixels of each record's image."""
        teacher = self.teachers[kind]
        for batch in batched(records, teacher.batch_size):
            files = [record["file_name"] for record in batch]
            images = [read_image(file, self.pixel_range) for file in files]  # at their full size
            if self.calibrations[kind].dehazes:
                images = [dehaze(image) for image in images]
            for record, found in zip(batch, cached_detections(teacher, images, files)):
                yield None if found is None else fit_to(found, tuple(record["image"].shape[1:]), [])

    def _compare(self, kind: str, records: Sequence[Input], own: Sequence[Instances]) -> list[Any]:
        """For each image of all processes that a teacher has an opinion on: the detector's
        detections, the teacher's, and any true labels."""
        rows, found = [], self._detect(kind, track(records, "Calibrating a teacher"))
        for record, mine, theirs in zip(records, own, found, strict=True):
            if theirs is not None:
                rows.append((mine, theirs, record.get("instances")))
        return list(chain(*comm.all_gather(rows)))

    def calibrate(self, records: Sequence[Input], own: Sequence[Instances], dehazes: bool) -> None:
        """Match each teacher's classes and set its weights.

        Args:
            records: this process's images. Those with `instances` are labelled.
            own: the detector's consensus on each.
            dehazes: whether the teachers are to see dehazed images.
        """
        for kind, teacher in self.teachers.items():
            calibration = self.calibrations[kind]
            calibration.dehazes = dehazes
            rows = self._compare(kind, records, own)
            mine, theirs = [row[0] for row in rows], [row[1] for row in rows]
            by_name = match_by_name(teacher.classes, self.classes)
            by_overlap = match_by_overlap(mine, theirs, by_name)
            calibration.matches, calibration.by_overlap = by_name | by_overlap, list(by_overlap)

            theirs = [translate(found, calibration.matches) for found in theirs]
            known = sorted(set(calibration.matches.values()))
            weights = estimate_weights(mine, theirs, known, self.num_classes)
            labelled = [x for x in zip(mine, theirs, (row[2] for row in rows)) if x[2] is not None]
            if labelled:
                weights = fit_weights(labelled, known, weights)
            calibration.weights = weights.tolist()
            calibration.added = (
                count_missed(mine, theirs, self.num_classes) * (weights > 0)
            ).tolist()
        for row in self.table()[1:]:
            logger.info(
                "Teacher %s, on the class %s, from its %s: weight %s, %s boxes added.", *row
            )

    def join(self, records: Sequence[Input], own: Sequence[Instances]) -> list[Instances]:
        """The detector's detections `own` on each image, fused with the teachers'."""
        voters = {kind: x for kind, x in self.calibrations.items() if any(x.weights)}
        fused = []
        for mine, *answers in zip(own, *(self._detect(kind, records) for kind in voters)):
            opinions, weights = [], []
            for calibration, found in zip(voters.values(), answers):
                if found is not None:
                    opinions.append(translate(found, calibration.matches))
                    weights.append(calibration.weights)
            fused.append(fuse_weighted(mine, opinions, torch.tensor(weights)) if opinions else mine)
        return fused

    def table(self) -> list[list[str]]:
        """The class matching and the weights, with a heading; no rows without a teacher."""
        rows = []
        for kind, calibration in self.calibrations.items():
            teacher = self.teachers[kind]
            if not calibration.matches:
                rows.append([teacher.name, "all", "no class matches", "0.00", "0"])
            for own in sorted(set(calibration.matches.values())):
                theirs = [x for x, matched in calibration.matches.items() if matched == own]
                names = some(teacher.classes[x] for x in theirs)
                if theirs[0] in calibration.by_overlap:
                    names += " (by overlap)"
                name = self.classes[own] if self.classes else str(own)
                figures = [f"{calibration.weights[own]:.2f}", str(calibration.added[own])]
                rows.append([teacher.name, name, names, *figures])
        heading = ["teacher", "your class", "its classes", "weight", "boxes added"]
        return [heading, *rows] if rows else []
