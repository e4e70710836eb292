"""The default method: self-training on fixed labels from a teacher that knows more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from detectron2.structures import Instances
from torch import Tensor

from sfod.data.loader import Input, Loader, PseudoLabeledLoader
from sfod.errors import SfodError
from sfod.methods.base import Method
from sfod.methods.default.draws import draw_images
from sfod.methods.default.teacher import GAINS, SAMPLE_SIZE, SCALES, SHARES, ConsensusTeacher
from sfod.methods.teachers import OutsideTeachers
from sfod.modeling import Learner
from sfod.modeling.fusion import pack, unpack
from sfod.progress import show
from sfod.registry import METHODS, enabled

_MAX_EPOCHS = 4  # a longer schedule lowers the learning rate, so that few images teach little


@METHODS.register("consensus")
class Consensus(Method):
    """Labels target images once with a `ConsensusTeacher`, and trains on those labels.

    The student starts from the teacher's norm statistics. The labels never change, so the
    student's errors cannot reinforce themselves. Under this name it runs without the guard.

    Args:
        scales: the enlargements to try for one of the teacher's two views.
        breadth: it pre-labels this many times as many images as the schedule shows.
        balance: the fraction of the schedule that is drawn by boxes, rare classes first.
        sample: how many images with objects the validation sample holds.
        shares: the fractions of `SFOD.NORM.BLEND` to try.
        gains: the contrast factors to try on a model whose statistics are folded away.
        foundation: the model of the teacher `huggingface`, which then votes beside `SFOD.TEACHERS`.

    Attributes:
        flipped: the teacher's detections on each flipped image, by its index in the target.
        labels: the consensus on each image that is drawn for training.
    """

    teacher: ConsensusTeacher
    takes_teachers = True

    def __init__(
        self,
        scales: Sequence[float] = SCALES,
        breadth: float = 1.5,
        balance: float = 0.8,
        sample: int = SAMPLE_SIZE,
        shares: Sequence[float] = SHARES,
        gains: Sequence[float] = GAINS,
        foundation: str = "",
    ) -> None:
        super().__init__()
        if min(breadth, sample, *scales) <= 0:
            raise ValueError("scales, breadth and sample must be positive")
        if not 0 <= balance <= 1:
            raise ValueError("balance must lie between 0 and 1")
        self.scales, self.breadth, self.balance = scales, breadth, balance
        self.sample, self.shares, self.gains, self.foundation = sample, shares, gains, foundation
        self.flipped: dict[int, Instances] = {}
        self.labels: dict[int, Instances] = {}

    def get_extra_state(self) -> dict[str, Any]:
        return {"flipped": pack(self.flipped), "labels": pack(self.labels)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.flipped, self.labels = unpack(state["flipped"]), unpack(state["labels"])

    @property
    def outside(self) -> OutsideTeachers:
        """The outside teachers, of which there may be none."""
        assert self.teacher.outside is not None
        return self.teacher.outside

    def wants_guard(self) -> bool:
        return False

    def check(self, model: Learner) -> None:
        super().check(model)
        if model.adapter.task != "detection" or self.domains.target is None:
            raise SfodError("This method labels boxes, so it needs a detector and SFOD.TARGET.")
        named = enabled(self.cfg.SFOD.TEACHERS)
        if self.foundation and "huggingface" in named:
            raise SfodError("Name one Hugging Face teacher: by `foundation` or in SFOD.TEACHERS.")
        if self.foundation:
            named["huggingface"] = {"model": self.foundation}
        count = model.adapter.num_classes(self.cfg)
        outside = OutsideTeachers(self.cfg, named, self.domains.target, self.domains.classes, count)
        self.teacher = ConsensusTeacher(model.student, outside)

    def prepare(self, model: Learner, source_statistics: Mapping[str, Tensor]) -> None:
        blend = self.cfg.SFOD.NORM.BLEND
        shares = [share * blend for share in self.shares if blend > 0]
        self.outside.announce()
        self.teacher.calibrate(self, model, self.sample, shares, self.gains, self.scales)
        if table := self.outside.table():
            show("How the outside teachers vote", table)
        super().prepare(model, source_statistics)

    def adapt_statistics(self, model: Learner) -> None:
        model.student.load_state_dict(self.teacher.network.state_dict())

    @property
    def images_needed(self) -> int:
        return max(round(self.breadth * self.images_shown), self.sample)

    def groundwork(self, model: Learner) -> Iterator[None]:
        def pre_label(batch: list[Input]) -> list[Instances]:
            return self.teacher.detect(model, batch, mirror=True)

        label = partial(self.teacher.label, model, self.flipped)
        target = self.domains.deployed
        trainable = set(target.groups[0])
        candidates = [index for index in target.order if index in trainable][: self.images_needed]
        yield from self._fill(self.flipped, pre_label, candidates, "Pre-labelling")
        yield from self._fill(self.labels, label, self._draws(), "Labelling")

    def _fill(
        self,
        found: dict[int, Instances],
        detect: Callable[[list[Input]], list[Instances]],
        indices: Sequence[int],
        purpose: str,
    ) -> Iterator[None]:
        """Add the detections on those of `indices` that `found` lacks, a batch at a time."""
        missing = [index for index in dict.fromkeys(indices) if index not in found]
        for batch in self.domains.deployed.map(detect, missing, self.pass_size, purpose):
            found.update(batch)
            yield

    def _draws(self) -> list[int]:
        """The schedule's images, with their repeats."""
        return draw_images(self.flipped, self.images_shown, self.balance)

    def loaders(self) -> list[Loader]:
        draws = [index for index in self._draws() if index in self.labels]
        labelled = PseudoLabeledLoader(self.domains.deployed, self.labels, draws)
        return [*self.domains.loaders[:-1], labelled]

    def rate(self, step: int) -> float:
        return min(_MAX_EPOCHS * max(len(self.flipped), 1) / max(self.images_shown, 1), 1)

    def selection(self, model: Learner, step: int) -> str:
        described, statistics = super().selection(model, step), self.teacher.statistics
        return f"{described}, from {statistics}" if statistics else described


@METHODS.register("guarded")
class Guarded(Consensus):
    """`consensus` under the guard, even where the run also has labelled images."""

    def wants_guard(self) -> bool:
        return True
