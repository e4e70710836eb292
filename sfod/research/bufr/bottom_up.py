"""Bottom-up feature restoration's schedule (Eastwood et al., ICLR 2022)."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from sfod.errors import SfodError
from sfod.methods.base import Method
from sfod.modeling import Learner
from sfod.modeling.adapters.parts import backbone_of, stages
from sfod.registry import METHODS


def blocks(model: Any) -> list[list[nn.Parameter]]:
    """The backbone's trainable parameters, bottom up: the stem, each stage, then any pyramid."""
    if len(stages(model)) < 2:
        raise SfodError("Training bottom up needs a ResNet's stages.")
    place = {p: i for i, module in enumerate(stages(model).values()) for p in module.parameters()}
    found: dict[int, list[nn.Parameter]] = {}
    for name, parameter in backbone_of(model).named_parameters():
        if parameter.requires_grad:
            index = place.get(parameter, len(place) if name.startswith(("fpn", "top")) else 0)
            found.setdefault(index, []).append(parameter)
    return [found[index] for index in sorted(found)]


@METHODS.register("bottom_up")
class BottomUp(Method):
    """BUFR's schedule (Eastwood et al., ICLR 2022): blocks are unfrozen from the bottom up.

    The steps are split evenly among the blocks. Whenever a block is unfrozen, the optimiser's state
    is reset and the learning rate is multiplied by `decay`.
    """

    def __init__(self, decay: float = 0.2) -> None:
        super().__init__()
        self.decay = decay

    def optimizers(self, model: Learner) -> list[Optimizer]:
        self._optimizers = super().optimizers(model)
        self._blocks = blocks(model.student)
        return self._optimizers

    def _stage(self, step: int) -> int:
        return step * len(self._blocks) // max(self.cfg.SOLVER.MAX_ITER, step + 1)

    def rate(self, step: int) -> float:
        return self.decay ** self._stage(step)

    def before_step(self, model: Learner, step: int) -> None:
        super().before_step(model, step)
        for index, block in enumerate(self._blocks):
            for parameter in block:
                parameter.requires_grad_(index <= self._stage(step))
        if self._stage(step) != self._stage(step - 1):
            self._optimizers[0].state.clear()
