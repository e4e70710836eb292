"""Choosing what to ship, without labels.

Candidates are scored on held-out images against the consensus of the model that training starts
from. That sees a detector drift or collapse. It cannot see an error that the consensus shares.
"""

import logging
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sfod.data.views import SURE
from sfod.methods.agreement import consensus_ap
from sfod.methods.base import evaluating
from sfod.methods.consensus import Consensus
from sfod.methods.statistics import State, copy_state
from sfod.modeling import Learner
from sfod.modeling.consensus import detect
from sfod.registry import METHODS

logger = logging.getLogger(__name__)

CHECKS = 4  # of the trained model, evenly spread over the run
_ENOUGH = 10  # confident boxes among all the labels; fewer teach nothing
_COLLAPSED = 0.75  # of the best agreement so far


def least_agreement(highest: float, collapsed: bool = False) -> float:
    """What a later model needs, beside the `highest` so far, to be preferred.

    The consensus shares the first model's errors, so a model that mends them agrees less. It may
    lose a tenth; but no more than three quarters of the disagreement, since a model that is
    nearly always the same on every view has little to mend. A run that has collapsed gets half.
    """
    return highest - max(min(0.1 * highest, 0.75 * (100 - highest)) / (1 + collapsed), 1)


class Guard(torch.nn.Module):
    """The record of a run's candidates.

    Attributes:
        scores: each candidate's agreement with the consensus, by step. Step 0 is before training.
        best: the weights of the candidate at `best_step`.
    """

    def __init__(self) -> None:
        super().__init__()

        self.scores: dict[int, float] = {}
        self.best: State = {}
        self.best_step = self.collapses = 0

    def get_extra_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scores", "best", "best_step", "collapses")}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def consider(self, step: int, score: float, network: Any) -> bool:
        """Record a candidate. Returns whether it has collapsed."""
        highest = max(self.scores.values(), default=0)
        self.scores[step] = score
        if score >= least_agreement(highest, self.collapses > 0):
            self.best, self.best_step = copy_state(network), step
        return score < _COLLAPSED * highest


@METHODS.register("guarded")
class Guarded(Consensus):
    """`consensus`, with its `sample` images held out, or a fifth of them all if that is fewer.
    It ships the run's best model, and goes back to the best so far when training collapses."""

    @wraps(Consensus.__init__)  # type: ignore[misc]
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.guard = Guard()
        self._optimizers: list[Optimizer] = []

    @property
    def held_out(self) -> list[int]:
        return self.target.order[: min(self.sample, len(self.target) // 5)]

    def optimizers(self, model: Learner) -> list[Optimizer]:
        self._optimizers = super().optimizers(model)
        return self._optimizers

    def groundwork(self, model: Learner) -> Iterator[None]:
        yield from super().groundwork(model)
        if not self.guard.scores:
            self._consider(model, 0)
            yield

    @property
    def _sure_boxes(self) -> int:
        return sum(int((found.scores >= SURE).sum()) for found in self.labels.values())

    @property
    def _checked(self) -> list[int]:
        """The held-out images; with none, those that train."""
        return [i for i in self.held_out if i in self.labels] or sorted(self.labels)[: self.sample]

    def _consider(self, model: Learner, step: int) -> bool:
        found, reference = [], []
        with evaluating(model):
            for batch in self.target.readable(self._checked, self.pass_size):
                found += detect(model.run(model.exported, batch))
                reference += [self.labels[record["index"]] for record in batch]
        score = consensus_ap(found, reference)
        logger.info("Agreement with the consensus is %.1f after step %d.", score, step)
        return self.guard.consider(step, score, model.exported)

    def rate(self, step: int) -> float:
        return super().rate(step) / 4**self.guard.collapses

    def after_step(self, model: Learner, step: int) -> None:
        super().after_step(model, step)
        done, steps = step + 1, self.cfg.SOLVER.MAX_ITER
        due = done % -(-steps // CHECKS) == 0 and done < steps
        if due and self._sure_boxes >= _ENOUGH and self._consider(model, done):
            model.student.load_state_dict(self.guard.best)
            model.reset_teacher()
            for optimizer in self._optimizers:
                optimizer.state.clear()
            self.guard.collapses += 1
            logger.warning(
                "Training collapsed by step %d. Going on from the model of step %d, at a quarter "
                "of the rate.",
                done,
                self.guard.best_step,
            )

    def finish(self, model: Learner) -> dict[str, Tensor]:
        statistics = super().finish(model)
        if self.cfg.SOLVER.MAX_ITER and self._sure_boxes >= _ENOUGH:
            self._consider(model, self.cfg.SOLVER.MAX_ITER)
        model.exported.load_state_dict(self.guard.best)
        return statistics

    def selection(self, model: Learner) -> str:
        guard, steps = self.guard, self.cfg.SOLVER.MAX_ITER
        shipped = "the source model" + (f" with {self.form}" if self.form else ", unchanged")
        if guard.best_step:
            start = f", from {self.form}" * bool(self.form)
            shipped = f"the averaged model after step {guard.best_step} of {steps}{start}"
        if self._sure_boxes < _ENOUGH:
            return f"{shipped}: {self._sure_boxes} confident boxes are too few to learn from"
        scores = ", ".join(f"{score:.1f} at step {step}" for step, score in guard.scores.items())
        kind = "held-out" if self._checked[0] in self.held_out else "training"
        return (
            f"{shipped}: the latest whose agreement with the consensus on {len(self._checked)} "
            f"{kind} image(s) is close to the best ({scores})"
        )
