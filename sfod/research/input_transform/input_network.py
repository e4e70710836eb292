"""The learned input transformation of Mummadi et al. (2021)."""

from typing import Any

import torch
from torch import Tensor, nn

from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.adapters.parts import backbone_of
from sfod.modeling.layers import Layer
from sfod.registry import LAYERS


@LAYERS.register("input_transform")
class InputTransform(Layer):
    """A learned transformation of the input image, initialised to the identity.

        x ← gain · (kept · x + (1 - kept) · r(x)) + offset

    r is `depth` 3×3 convolutions with group norm. Its size is sfod's choice, not the paper's.
    """

    needs = (Need.COLOR,)

    def __init__(self, model: Any, batch: Batch, channels: int = 8, depth: int = 3) -> None:
        super().__init__()
        self.batch, self.network = batch, nn.Sequential()
        for inputs in [3, *[channels] * (depth - 2)]:
            convolution = nn.Conv2d(inputs, channels, 3, padding=1)
            self.network.extend([convolution, nn.GroupNorm(1, channels), nn.ReLU()])
        self.network.append(nn.Conv2d(channels, 3, 3, padding=1))
        self.kept = nn.Parameter(torch.ones(()))
        self.gain = nn.Parameter(torch.ones(3, 1, 1))
        self.offset = nn.Parameter(torch.zeros(3, 1, 1))
        backbone_of(model).register_forward_pre_hook(self._transform)

    def _transform(self, module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        mixed = self.kept * x + (1 - self.kept) * self.network(x)
        return (self.gain * mixed + self.offset) * self.batch.cells(x)
