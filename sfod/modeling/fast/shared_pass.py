"""One pass of a network for several losses that scale its input's gradient differently."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sfod.losses import scale_gradient


class _TwoGradients(torch.autograd.Function):
    """Gives a network's output twice. The first copy's gradient reaches only the parameters, and
    the second's only the input."""

    @staticmethod
    def forward(ctx: Any, network: nn.Module, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            ctx.input = x.detach().requires_grad_(x.requires_grad)
            ctx.output, ctx.parameters = network(ctx.input), parameters
        return ctx.output.detach().clone(), ctx.output.detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, for_parameters: Tensor, for_input: Tensor) -> tuple[Tensor | None, ...]:
        dx = None
        if ctx.input.requires_grad:
            (dx,) = torch.autograd.grad(ctx.output, ctx.input, for_input, retain_graph=True)
        return None, dx, *torch.autograd.grad(ctx.output, ctx.parameters, for_parameters)


class SharedPass:
    """`SharedPass(network, x)(scale)` is `network(scale_gradient(x, scale))`, gradients included.

    For any number of scales it takes one forward pass, and about one backward pass.
    """

    def __init__(self, network: nn.Module, x: Tensor) -> None:
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._for_parameters, self._for_input = _TwoGradients.apply(network, x, *trained)

    def __call__(self, scale: float) -> Tensor:
        zero = scale_gradient(self._for_input, scale) - self._for_input.detach()
        return self._for_parameters + zero
