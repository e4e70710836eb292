"""The guard's candidates, and the conditions on which one replaces another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from statistics import fmean
from typing import Any

from sfod.methods.default.statistics import State, copy_state

SOURCE = -1  # stands for the source model among the candidates' steps
_COLLAPSED = 0.75  # of the highest score so far
_CHANCE = 1  # AP50; the most by which chance moves a score
_KEPT_OF_A_CLASS = 0.75  # of the source model's AP50 in it


@dataclass
class Candidates:
    """The candidates so far.

    Attributes:
        scores: each one's score, by its step.
        source_by_class: the source model's AP50 in each class that has enough labels to judge.
        worth_by_class: the sum of the labels' squared scores in each of those classes.
        best: the weights of the one at `best_step`, unless that is the source model.
        fallback: the weights of the one at `fallback_step`. Of all that have been `best`, it has
            the highest score. It takes over if a collapse disqualifies `best`.
    """

    scores: dict[int, float] = field(default_factory=dict)
    source_by_class: dict[int, float] = field(default_factory=dict)
    worth_by_class: dict[int, float] = field(default_factory=dict)
    best: State = field(default_factory=dict)
    best_step: int = SOURCE
    fallback: State = field(default_factory=dict)
    fallback_step: int = SOURCE
    collapses: int = 0

    def required_score(self, may_correct_teacher: bool) -> float:
        """The score that the next candidate needs in order to replace the best so far.

            score ≥ highest - max(1, min(0.1 · highest, 0.75 · (100 - highest)))
            score ≥ source + max(-1, 0.1 · (agreement - 80))

        After a collapse, the first condition's tolerance is 1. The second keeps a source model
        that already agrees with the teacher, and so has little to learn from it. `agreement`
        is its mean AP50 in the classes that have enough labels to judge. Stray labels of absent
        classes lower its score, and would look like much to learn.

        Args:
            may_correct_teacher: whether it has trained on a target that shows a shift. Any other
                candidate must lead the source model by 1.
        """
        source, highest = self.scores[SOURCE], max(self.scores.values())
        tolerance = min(0.1 * highest, 0.75 * (100 - highest))
        if self.collapses:
            tolerance = _CHANCE
        agreement = fmean(self.source_by_class.values()) if self.source_by_class else source
        least_lead = -_CHANCE if may_correct_teacher else _CHANCE
        lead = max(least_lead, 0.1 * (agreement - 80))
        return max(highest - max(tolerance, _CHANCE), source + lead)

    def required_in_class(self, label: int) -> float:
        """The AP50 that a candidate needs in a class whose labels are worth n:

            min(0.75 · source, source - 100 / n)

        One object moves AP50 by about 100 / n, so a smaller loss is no evidence of harm.
        """
        source, worth = self.source_by_class[label], self.worth_by_class.get(label, inf)
        return min(_KEPT_OF_A_CLASS * source, source - 100 / worth)

    def consider(
        self,
        step: int,
        score: float,
        by_class: Mapping[int, float],
        network: Any,
        may_correct_teacher: bool = True,
    ) -> bool:
        """Record a candidate, and keep it if it reaches the `required_score` and loses no class.
        Returns whether it collapsed."""
        required = self.required_score(may_correct_teacher)
        collapsed = score < _COLLAPSED * max(self.scores.values())
        self.scores[step] = score
        keeps_classes = all(
            by_class.get(label, 0) >= self.required_in_class(label)
            for label in self.source_by_class
        )
        if keeps_classes and score >= required:
            self.best, self.best_step = copy_state(network), step
            if score >= self.scores[self.fallback_step]:
                self.fallback, self.fallback_step = self.best, step
        return collapsed

    def record_collapse(self) -> None:
        """Narrow the tolerance, for the best so far too: its lower score may have been the start of
        the collapse."""
        self.collapses += 1
        if self.scores[self.best_step] < self.required_score(may_correct_teacher=True):
            self.best, self.best_step = self.fallback, self.fallback_step


def describe_candidate(step: int) -> str:
    """A candidate's name in messages and tables."""
    if step == SOURCE:
        return "the source model"
    return f"the model after step {step}" if step else "the model before training"
