"""One training step's passes, each run at most once, and only if a loss asks for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import nn

from sfod.data.loader import Input
from sfod.losses import Rows
from sfod.losses.needs import Need
from sfod.modeling.adapters import DetectorPass, Pass

if TYPE_CHECKING:
    from sfod.modeling.meta_arch.learner import Learner


class Term(nn.Module):
    """A loss over a whole `Step`, for what rows cannot say: boxes, feature maps, statistics.

    Attributes:
        needs: what the run must provide.
    """

    needs: ClassVar[tuple[Need, ...]] = ()

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def reads_features(arguments: Mapping[str, Any]) -> bool:
        """Whether, with these config arguments, it needs more of a detector than its detections and
        its losses on given boxes."""
        return True


class Step:
    """Inputs with labels are the source; those without are the target.

    With no target at all, losses over rows act on the source.

    Attributes:
        shared: where a loss may leave what the step's other losses can reuse.
    """

    def __init__(self, learner: "Learner", inputs: Sequence[Input]) -> None:
        key = learner.adapter.label_key
        self.learner, self.progress = learner, learner.progress
        self.labeled = [record for record in inputs if key in record]
        self.unlabeled = [record for record in inputs if key not in record]
        self.shared: dict[str, Any] = {}
        self._inputs = self.unlabeled or self.labeled

    @cached_property
    def student(self) -> Pass:
        """The student on its view of the target images."""
        return self.learner.run(self.learner.student, self._inputs, self.learner.views)

    @cached_property
    def source(self) -> Pass:
        """The student on the labelled images: on their views, unless the target has those."""
        return (
            self.learner.run(self.learner.student, self.labeled) if self.unlabeled else self.student
        )

    def run_domains_together(self) -> None:
        """Take the student's maps of the source and of the target from one pass of its backbone.

        That needs images of the same sizes in both, since padding changes the maps.
        """
        source, target = self.source, self.student
        if source is target or set(source.sizes) != set(target.sizes):
            return
        both = self.learner.adapter(source.model, [*source.images, *target.images])
        counts = [len(source.images), len(target.images)]
        source.maps, target.maps = {}, {}
        for name, maps in both.maps.items():
            source.maps[name], target.maps[name] = maps.split(counts)

    @cached_property
    def teacher(self) -> Pass:
        """The teacher on the plain target images. Read it under `torch.no_grad()`."""
        learner = self.learner
        return learner.run(
            learner.student if learner.teacher is None else learner.teacher, self._inputs
        )

    @cached_property
    def detections(self) -> list[Instances]:
        """On the plain target images: those that the inputs bring, or else the teacher's.

        The first kind stays on the CPU, where choosing among them does not wait for a GPU.
        """
        if "detections" in self._inputs[0]:
            return [record["detections"] for record in self._inputs]
        assert isinstance(self.teacher, DetectorPass)
        with torch.no_grad():
            return self.teacher.detections()

    @cached_property
    def pseudo_labels(self) -> list[Instances]:
        """The labeller's targets from the `detections`."""
        labeler, detections = self.learner.labeler, self.detections
        assert labeler is not None
        # A module may hold tensors. A function chooses faster among so few boxes on the CPU.
        device = self.learner.device if isinstance(labeler, nn.Module) else "cpu"
        detections = [found.to(device) for found in detections]
        with torch.no_grad():
            targets = [labeler(found) for found in detections]
        count = sum(int((target.gt_classes >= 0).sum()) for target in targets)
        get_event_storage().put_scalar("pseudo_labels_per_image", count / len(targets))
        return targets

    @cached_property
    def sites(self) -> Any:
        """Where target rows are taken: where the teacher looks, if there is one."""
        if not self.learner.taught:
            return self.student.sites(self.student.windows, self.learner.rois)
        if self.learner.labeler is not None:
            _ = self.pseudo_labels  # first, so that the rows reuse that pass of the head
        with torch.no_grad():
            return self.teacher.sites(self.student.windows, self.learner.rois)

    @cached_property
    def source_sites(self) -> Any:
        """Where source rows are taken, by the same label-free rule."""
        return self.source.sites(self.source.windows, self.learner.rois)

    @cached_property
    def source_rows(self) -> Rows:
        """The student's predictions on the labelled images, with their labels and domains."""
        rows, labels = (
            self.source.rows(self.source_sites),
            self.source.labels(self.source_sites, self.labeled),
        )
        domains = labels.new_tensor(self.source.domains)[rows.groups]
        return replace(rows, labels=labels, domains=domains, progress=self.progress)

    @cached_property
    def teacher_rows(self) -> Rows:
        """The teacher's predictions at the sites."""
        sites = self.sites
        with torch.no_grad():
            rows = self.teacher.rows(sites)
        if isinstance(self.teacher, DetectorPass) and self.learner.labeler is None:
            # Soft labels have no count of their own. This one falls if the teacher collapses.
            count = int((rows.probs[:, -1] < 0.5).sum()) / len(self._inputs)
            get_event_storage().put_scalar("foreground_rois_per_image", count)
        return rows

    @cached_property
    def rows(self) -> Rows:
        """The student's predictions at the sites, with every part that some loss needs."""
        learner, rows = self.learner, replace(self.student.rows(self.sites), progress=self.progress)
        if rows.groups is not None:
            ids = [record.get("index", i) for i, record in enumerate(self._inputs)]
            rows = replace(rows, groups=rows.groups.new_tensor(ids)[rows.groups])
        if learner.taught:
            rows = replace(rows, teacher=self.teacher_rows)
        if Need.COMMITTEE in learner.needs:
            members = (
                learner.run(learner.student, self._inputs, learner.committee_views)
                for _ in range(learner.committee_size)
            )
            rows = replace(rows, committee=tuple(member.rows(self.sites) for member in members))
        if Need.SOURCE in learner.needs:
            rows = replace(rows, source=self.source_rows)
        return rows
