"""The default method: self-training on labels from teachers that know more."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

from detectron2.structures import Instances
from torch import Tensor

from sfod.data.loader import Draw, Input, Loader, PseudoLabeledLoader
from sfod.errors import SfodError
from sfod.methods.base import Method, evaluating
from sfod.methods.default.dehazing import can_learn_dehazing, dehaze_some, learn_dehazing
from sfod.methods.default.draws import draw_images
from sfod.methods.default.teacher import GAINS, SAMPLE_SIZE, SCALES, SHARES, ConsensusTeacher
from sfod.methods.teachers import OWN_TEACHERS, EmaTeacher, OutsideTeachers
from sfod.modeling import Learner
from sfod.modeling.fusion import pack, unpack
from sfod.progress import console, show
from sfod.registry import METHODS, TEACHERS, enabled

_MAX_EPOCHS = 4  # a longer schedule lowers the learning rate, so that few images teach little
_MIN_IMAGES = 256  # that are labelled, however short the schedule
_LABELLED_EPOCHS = 10  # over the images with true labels, in at most half of the schedule
_UNDOING_HAZE = "first stages that have learnt to undo haze"


@METHODS.register("consensus")
class Consensus(Method):
    """Labels target images once with a `ConsensusTeacher`, and trains on those labels.

    The student starts from the chosen norm statistics, or in haze from first stages that undo it.
    Its EMA teacher gets only a minority vote on the labels, so that its errors cannot reinforce
    themselves. Under this name the method runs without the guard.

    Args:
        scales: the enlargements to try for one of the teacher's two views.
        breadth: it labels this many times as many images as the schedule shows.
        balance: the fraction of the schedule that is drawn by boxes, rare classes first.
        sample: on how many images with objects the statistics and the scale are chosen.
        shares: the fractions of `SFOD.NORM.BLEND` to try.
        gains: the contrast factors to try on a model with FrozenBN.
        foundation: the model of the teacher `huggingface`, which then votes beside `SFOD.TEACHERS`.

    Attributes:
        labels: the consensus on each image that may train, by its index in the target.
        undoes_haze: whether the student's first stages learn to undo haze. `pretrain` sets it.
    """

    teacher: ConsensusTeacher
    ema: EmaTeacher | None
    takes_teachers = True

    def __init__(
        self,
        scales: Sequence[float] = SCALES,
        breadth: float = 0.5,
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
        self.labels: dict[int, Instances] = {}
        self.undoes_haze = False

    def get_extra_state(self) -> dict[str, Any]:
        return {"labels": pack(self.labels)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.labels = unpack(state["labels"])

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
        own = {
            name: TEACHERS.build(name, named.pop(name)) for name in OWN_TEACHERS if name in named
        }
        self.ema = own.get("ema") if 0 < model.ema < 1 else None
        count = model.adapter.num_classes(self.cfg)
        target, classes = self.domains.target, self.domains.classes
        outside = OutsideTeachers(self.cfg, named, target, classes, count, model.student)
        self.teacher = ConsensusTeacher(model.student, own.get("views"), outside)

    def prepare(self, model: Learner, source_statistics: Mapping[str, Tensor]) -> None:
        blend = self.cfg.SFOD.NORM.BLEND
        shares = [share * blend for share in self.shares if blend > 0]
        voters = [self.teacher.views, self.ema if self.trains else None]
        names = [x.name for x in (*voters, *self.outside.teachers.values()) if x is not None]
        console.print(f"Teachers: {', '.join(names) or 'the detector alone'}.")
        self.teacher.calibrate(self, model, self.sample, shares, self.gains, self.scales)
        if self.teacher.dehazes:
            console.print("The images look hazy, and the fixed teachers see them dehazed.")
        if table := self.outside.table():
            show("How the outside teachers vote", table)
        super().prepare(model, source_statistics)

    def adapt_statistics(self, model: Learner) -> None:
        model.student.load_state_dict(self.teacher.adapted)

    @property
    def images_needed(self) -> int:
        return max(round(self.breadth * self.images_shown), min(self.images_shown, _MIN_IMAGES))

    def _training_images(self) -> list[int]:
        target = self.domains.deployed
        trainable = set(target.groups[0])
        return [index for index in target.order if index in trainable][: self.images_needed]

    def pretrain(self, model: Learner) -> None:
        """In haze, start again from the source model, and teach its first stages to undo it."""
        hazy = self.teacher.dehazes and self.cfg.SFOD.NORM.BLEND > 0
        self.undoes_haze = hazy and can_learn_dehazing(model.student)
        indices = self._training_images()[: self.cfg.SFOD.SURVEY_IMAGES]
        if not (self.undoes_haze and indices) or self.teacher.statistics == _UNDOING_HAZE:
            return
        records = chain(*self.domains.deployed.readable(indices, self.pass_size))
        images = [record["image"].to(model.device) for record in records]
        model.student.load_state_dict(self.teacher.network.state_dict())
        with evaluating(model):
            learn_dehazing(model.student, model.adapter, images)
        model.reset_teacher()
        model.reset_head_targets()
        self.teacher.statistics = _UNDOING_HAZE

    def groundwork(self, model: Learner) -> Iterator[None]:
        target, label = self.domains.deployed, partial(self.teacher.label, model)
        wanted = self._training_images()
        known = self.teacher.sample_labels
        self.labels.update({index: known[index] for index in wanted if index in known})
        missing = [index for index in wanted if index not in self.labels]
        for batch in target.map(label, missing, self.pass_size, "Labelling"):
            self.labels.update(batch)
            yield

    def loaders(self) -> list[Loader]:
        target, draws = self.domains.deployed, []
        if (labelled := self.labelled_target) is not None:
            count = min(_LABELLED_EPOCHS * len(labelled), -(-self.images_shown // 2))
            chosen = islice(cycle(labelled.order), count)
            draws = [Draw(labelled.files[i], labelled.as_detections(i), True) for i in chosen]
        for index in draw_images(self.labels, self.images_shown - len(draws), self.balance):
            draws.append(Draw(target.files[index], self.labels[index]))
        source = [] if labelled is not None else self.domains.loaders[:-1]
        return [*source, PseudoLabeledLoader(target, draws)]

    def relabel(self, model: Learner, batches: Sequence[list[Input]]) -> None:
        if self.undoes_haze:
            dehaze_some(batches[-1])
        if self.ema is not None:
            self.ema.join(model, [record for record in batches[-1] if not record["true_labels"]])

    def rate(self, step: int) -> float:
        return min(_MAX_EPOCHS * max(len(self.labels), 1) / max(self.images_shown, 1), 1)

    def selection(self, model: Learner, step: int) -> str:
        described, statistics = super().selection(model, step), self.teacher.statistics
        return f"{described}, from {statistics}" if statistics else described


@METHODS.register("guarded")
class Guarded(Consensus):
    """`consensus` under the guard, even where the run also has labelled images."""

    def wants_guard(self) -> bool:
        return True
