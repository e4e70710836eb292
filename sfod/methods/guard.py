"""Choosing which detector to ship, without labels.

The candidates are the untouched source model, the model before the first step, and the model at
four checks. Each is scored class by class against the labels of a `ConsensusTeacher`, on images
that it has not trained on. That shows drift, collapse and invented boxes. It cannot show an error
that all teachers share.
"""

import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from detectron2.structures import Instances

from sfod.data.duplicates import Gallery, thumbnail
from sfod.data.loader import Input
from sfod.data.views import CONFIDENT_SCORE
from sfod.methods.base import Method, evaluating
from sfod.methods.candidates import SOURCE, Candidates, describe_candidate
from sfod.methods.consensus_score import ByImage, Score, consensus_score, detect_on, score_with_vote
from sfod.methods.default.consensus import Consensus
from sfod.methods.default.teacher import ConsensusTeacher
from sfod.methods.default.validation_sample import ValidationSample, reserved_images
from sfod.methods.teachers import OwnViews
from sfod.modeling import Learner
from sfod.modeling.fusion import pack, unpack

logger = logging.getLogger(__name__)

CHECKS = 4  # evenly spread over the run
MIN_BOXES, MIN_IMAGES = 20, 6  # the evidence needed: confident boxes, and images that hold them
_MIN_EXAMINED = 256  # images that are cleared for training, however short the schedule


class Guard:
    """Holds images out of a run's training, scores its candidates on them, and keeps the best.

    Args:
        source: the plain source model, which the guard never changes.

    Attributes:
        sample: the images that candidates are scored on: its held-out part if the run trains.
        labels: the teacher's boxes on them.
        shifted: whether the teacher sees a sign of a domain shift there.
    """

    def __init__(self, source: Any, model: Learner, method: Method) -> None:
        self.source, self.model, self.method = source, model, method
        self.target, self.steps = method.domains.deployed, method.cfg.SOLVER.MAX_ITER
        self.candidates, self.sample = Candidates(), ValidationSample()
        self.labels: dict[int, Instances] = {}
        self.shifted = False
        self._trainable: dict[int, bool] = {}  # the images examined so far

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs."""
        return {
            "candidates": vars(self.candidates),
            "sample": vars(self.sample),
            "labels": pack(self.labels),
            "shifted": self.shifted,
            "trainable": self._trainable,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self.candidates = Candidates(**state["candidates"])
        self.sample, self.labels = ValidationSample(**state["sample"]), unpack(state["labels"])
        self.shifted, self._trainable = state["shifted"], state["trainable"]

    @property
    def judges_training(self) -> bool:
        """Whether the run trains, and the held-out images hold enough evidence to judge that."""
        return self.method.trains and not self._lack_of_evidence(self.sample.held_out)

    @property
    def reason(self) -> str:
        """Why some candidates are not considered; empty if all are."""
        if lack := self._lack_of_evidence(self.sample.images):
            return f"the images hold too few objects to judge any change ({lack})"
        if self.method.trains and (lack := self._lack_of_evidence(self.sample.held_out)):
            return f"too few objects could be held out to judge training ({lack})"
        return ""

    def prepare(self) -> None:
        """Draw and label the validation sample, unless the method has done so."""
        if isinstance(self.method, Consensus):
            teacher = self.method.teacher
        else:
            teacher = ConsensusTeacher(self.source, OwnViews())
            teacher.calibrate(self.method, self.model)
        self.sample, self.labels = teacher.sample, teacher.sample_labels
        self.shifted = teacher.shifted
        if self._lack_of_evidence(self.sample.images):
            logger.warning("The source model will be kept: %s.", self.reason)
        elif self.reason:
            logger.warning("No trained model will be shipped: %s.", self.reason)

    def start(self) -> None:
        """Score the source model, and the model as it is before the first step."""
        self.candidates = Candidates()
        if self._lack_of_evidence(self.sample.images):
            return
        score = consensus_score(self._source_detections, self.labels, self.judged)
        _log(score, SOURCE)
        self.candidates = Candidates({SOURCE: score.mean}, score.by_class, score.worth_by_class)
        if not _same_weights(self.model.exported, self.source):
            self._consider(0)

    def _lack_of_evidence(self, images: Mapping[int, float]) -> str:
        counts = [int((self.labels[index].scores >= CONFIDENT_SCORE).sum()) for index in images]
        boxes, occupied = sum(counts), sum(count > 0 for count in counts)
        if boxes >= MIN_BOXES and occupied >= MIN_IMAGES:
            return ""
        return (
            f"{boxes} confident boxes in {occupied} distinct images; "
            f"{MIN_BOXES} in {MIN_IMAGES} are needed"
        )

    @property
    def judged(self) -> dict[int, float]:
        """The images that candidates are scored on, with their weights."""
        return self.sample.held_out if self.judges_training else self.sample.images

    def _detect(self, network: Any) -> ByImage:
        with evaluating(self.model), self.model.autocast():
            return detect_on(network, self.target, self.judged, self.method.pass_size)

    @cached_property
    def _source_detections(self) -> ByImage:
        return self._detect(self.source)

    def _score(self, votes: bool) -> Score:
        found = self._detect(self.model.exported)
        if votes:
            return score_with_vote(found, self._source_detections, self.labels, self.judged)
        return consensus_score(found, self.labels, self.judged)

    def _consider(self, step: int) -> bool:
        # An untrained model has no vote, unless its statistics have already won by flip
        # consistency, as the default method's have.
        trained = step > 0
        score = self._score(self.shifted and (trained or isinstance(self.method, Consensus)))
        _log(score, step)
        return self.candidates.consider(
            step,
            score.mean,
            score.by_class,
            self.model.exported,
            may_correct_teacher=self.shifted and trained,
        )

    def groundwork(self) -> Iterator[None]:
        """Restrict the target's loader to images that are no near-duplicates of held-out ones.

        Only as many images are examined as the method needs. Like `Method.groundwork`, it can be
        stopped wherever it yields.
        """
        gallery, size = Gallery(), self.method.pass_size
        for cells in self.target.map(
            _thumbnails, list(self.sample.held_out), size, "Held-out images"
        ):
            for one in cells.values():
                gallery.add(one)

        def is_new(batch: list[Input]) -> list[bool]:
            return [cells not in gallery for cells in _thumbnails(batch)]

        wanted = max(self.method.images_needed, _MIN_EXAMINED)
        count = sum(self._trainable.values())
        settled = reserved_images(self.target) | set(self._trainable)
        rest = [index for index in self.target.order if index not in settled]
        if count < wanted:
            for verdicts in self.target.map(is_new, rest, size, "Finding near-duplicates"):
                self._trainable.update(verdicts)
                count += sum(verdicts.values())
                yield
                if count >= wanted:
                    break
        trainable = [index for index, new in self._trainable.items() if new][:wanted]
        self.target.groups = [sorted(trainable)]
        excluded = len(self._trainable) - count
        logger.info("%d held-out images and near-duplicates of them will not train.", excluded)

    def after_step(self, step: int) -> bool:
        """Score the model if a check is due after `step` steps, and roll it back if it has
        collapsed. Returns whether it has."""
        due = step % -(-self.steps // CHECKS) == 0 and step < self.steps
        if not (self.judges_training and due and self._consider(step)):
            return False
        candidates = self.candidates
        candidates.record_collapse()
        # The source model lacks the layers that the run has added.
        self.model.student.load_state_dict(candidates.best or self.source.state_dict(), False)
        self.model.reset_teacher()
        logger.warning(
            "Training collapsed by step %d. Going on from %s, at a quarter of the learning rate.",
            step,
            describe_candidate(candidates.best_step),
        )
        return True

    def finish(self, step: int) -> None:
        """Score the model after the last `step`, and give it the best candidate's weights, unless
        that is the source model."""
        if self.judges_training and step and self._consider(step):
            self.candidates.record_collapse()
        if not self.keeps_source:
            self.model.exported.load_state_dict(self.candidates.best)

    @property
    def keeps_source(self) -> bool:
        """Whether no candidate so far is good enough to replace the source model."""
        return self.candidates.best_step == SOURCE

    def selection(self) -> str:
        """Which model is shipped and, unless it is the last, why."""
        step, scores = self.candidates.best_step, self.candidates.scores
        if self.keeps_source:
            reason = (
                self.reason or "no adapted model scored well enough against the teachers' labels"
            )
            return f"the source model, unchanged: {reason}"
        shipped = self.method.selection(self.model, step)
        if self.reason:
            return f"{shipped}: {self.reason}"
        if step < max(scores):
            return f"{shipped}: later models scored lower against the teachers' labels"
        return shipped


def _log(score: Score, step: int) -> None:
    by_class = ", ".join(f"{ap:.1f} in class {label}" for label, ap in score.by_class.items())
    logger.info(
        "AP50 against the teachers is %.1f for %s; by class: %s.",
        score.mean,
        describe_candidate(step),
        by_class or "too few",
    )


def _thumbnails(batch: list[Input]) -> list[torch.Tensor]:
    return [thumbnail(record["image"]) for record in batch]


def _same_weights(network: Any, source: Any) -> bool:
    state, original = network.state_dict(), source.state_dict()
    if hasattr(network, "sfod_layers") or not original.keys() <= state.keys():
        return False
    return all(torch.equal(state[key], value) for key, value in original.items())
