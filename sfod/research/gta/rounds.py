"""Generalize-then-Adapt's rounds of self-training (Kundu et al., ICCV 2021)."""

from collections.abc import Mapping

from torch import Tensor

from sfod.errors import SfodError
from sfod.methods.base import Method, evaluating
from sfod.modeling import Learner
from sfod.modeling.layers import layers_of
from sfod.registry import METHODS


@METHODS.register("rounds")
class Rounds(Method):
    """Generalize-then-Adapt's self-training (Kundu et al., ICCV 2021).

    Each of the `rounds` starts with a new fixed teacher and new thresholds. A segmenter with a
    `head_ensemble` first selects its lowest-entropy head, and the auto-encoder refines its
    teacher's labels. A detector has neither.
    """

    def __init__(self, rounds: int = 3) -> None:
        super().__init__()
        self.rounds = rounds

    @property
    def _period(self) -> int:
        return max(-(-self.cfg.SOLVER.MAX_ITER // self.rounds), 1)

    def check(self, model: Learner) -> None:
        super().check(model)
        if model.ema != 1:
            raise SfodError("The method 'rounds' needs a fixed teacher: SFOD.EMA 1.")
        if ensemble := layers_of(model.teacher).get("head_ensemble"):
            ensemble.refining = True
        for loss in model.objective.losses.values():
            if getattr(loss, "refresh_period", 0):
                loss.refresh_period = self._period

    def prepare(self, model: Learner, source_statistics: Mapping[str, Tensor]) -> None:
        super().prepare(model, source_statistics)
        if ensemble := layers_of(model.student).get("head_ensemble"):
            with evaluating(model):
                ensemble.choose(
                    model.student, lambda: self.calibration_passes(model, "Choosing a head")
                )

    def before_step(self, model: Learner, step: int) -> None:
        if step % self._period == 0:
            model.reset_teacher()
        super().before_step(model, step)
