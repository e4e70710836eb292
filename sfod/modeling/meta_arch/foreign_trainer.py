"""What a meta-architecture does for itself under a trainer that is not sfod's."""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from sfod.data.loader import Input, open_target
from sfod.errors import SfodError
from sfod.modeling.adapters import Pass
from sfod.modeling.meta_arch.step import Step
from sfod.modeling.norms.batch_norm import measure_statistics
from sfod.modeling.scope import apply_scope

if TYPE_CHECKING:
    from sfod.modeling.meta_arch.learner import Learner


class ForeignTrainerSupport(nn.Module):
    """Freezes what `SFOD.SCOPE` leaves out, adapts the norm statistics before the first step, and
    moves the teacher after each step of whichever optimiser holds the student's parameters.

    Attributes:
        steps: how many have been taken. It is saved with the model, so a resumed run goes on.
    """

    steps: Tensor

    def __init__(self, learner: "Learner", cfg: CfgNode) -> None:
        super().__init__()
        self.cfg = cfg
        self.register_buffer("steps", torch.tensor(0))
        self._prepared = False
        apply_scope(learner.student, cfg.SFOD.SCOPE, cfg.SFOD.FROZEN, learner.layers)
        hook = register_optimizer_step_post_hook(partial(_after_step, weakref.ref(learner)))
        weakref.finalize(learner, hook.remove)

    def before_step(self, learner: "Learner", step: Step) -> dict[str, Tensor]:
        """Called at the start of each training pass. Returns any loss that it has to add."""
        steps = int(self.steps)
        step.progress = steps / max(self.cfg.SOLVER.MAX_ITER, steps + 1)
        if not self._prepared:
            _check_losses(learner)
            if steps == 0:
                self._prepare(learner, step)
            self._prepared = True
        if comm.get_world_size() == 1:
            return {}
        # DefaultTrainer's DistributedDataParallel wants a gradient for every parameter.
        corners = [p.flatten()[0] for p in learner.parameters() if p.requires_grad]
        return {"loss_unused_parameters": 0 * torch.stack(corners).sum()}

    def _prepare(self, learner: "Learner", step: Step) -> None:
        sfod = self.cfg.SFOD

        def passes() -> Iterator[Pass]:
            batches: Iterable[list[Input]] = [step.unlabeled or step.labeled]
            if sfod.TARGET:
                size = max(self.cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size(), 2)
                batches = open_target(self.cfg).calibration_batches(sfod.SURVEY_IMAGES, size)
            for batch in batches:
                yield learner.run(learner.student, batch)

        learner.eval()
        with torch.autocast(learner.device.type, enabled=False):
            if sfod.NORM.BLEND > 0 and step.unlabeled:
                measure_statistics(learner.student, passes(), learner.rois, sfod.NORM.BLEND)
                learner.reset_teacher()
            learner.prepare(passes)
        learner.train()


def _check_losses(learner: "Learner") -> None:
    for name, loss in learner.objective.losses.items():
        if getattr(loss, "refresh_period", 0) or hasattr(loss, "fit"):
            raise SfodError(f"The loss '{name}' needs passes over the data set: use `sfod train`.")


def _after_step(reference: "weakref.ref[Learner]", optimizer: Optimizer, *arguments: Any) -> None:
    learner = reference()
    if learner is None or learner.foreign_trainer is None:
        return
    own = set(learner.student.parameters())
    if any(p in own for group in optimizer.param_groups for p in group["params"]):
        learner.after_step(int(learner.foreign_trainer.steps))
        learner.foreign_trainer.steps += 1
