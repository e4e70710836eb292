"""The faster layers against PyTorch's and detectron2's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign
from torch import nn

from sfod.modeling.fast import accelerate
from sfod.modeling.fast.winograd import winograd


def assert_same(fast, stock, inputs, tolerance=2e-4):
    """Values, and gradients for a random direction."""
    direction = torch.randn_like(stock)
    gradients = (torch.autograd.grad(y, x, direction) for y, x in zip((fast, stock), inputs))
    for got, wanted in [(fast, stock), *zip(*gradients, strict=True)]:
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 4, 8), (3, 7, 10), (5, 61, 50), (2, 100, 90)])
def test_winograd_is_a_convolution(shape):
    torch.manual_seed(0)
    count, height, width = shape
    inputs = [
        torch.randn(*s, requires_grad=True) for s in ((count, 5, height, width), (6, 5, 3, 3), (6,))
    ]
    assert_same(winograd(*inputs), F.conv2d(*inputs, padding=1), [inputs, inputs])


@pytest.mark.parametrize("norm", ["live", "stored", "frozen", "group", "none"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_with_its_norm(norm, stride):
    torch.manual_seed(0)
    kinds = {"frozen": FrozenBatchNorm2d(48), "group": nn.GroupNorm(4, 48), "none": None}
    layer = kinds.get(norm, nn.BatchNorm2d(48))
    for value in layer.state_dict().values() if layer else ():
        value.copy_(torch.rand(value.shape) + 0.5)
    stock = Conv2d(48, 48, 3, stride, 1, bias=norm != "live", norm=layer, activation=torch.tanh)
    fast = copy.deepcopy(stock.train(norm == "live"))
    accelerate(fast)
    x = torch.randn(2, 48, 18, 21, requires_grad=True)
    assert_same(fast(x), stock(x), [[x, *m.parameters()] for m in (fast, stock)])
    torch.testing.assert_close(fast.state_dict(), stock.state_dict())


@pytest.mark.parametrize("sampling", [0, 2])
def test_roi_align_with_boxes_that_are_thin_large_or_outside(sampling):
    torch.manual_seed(0)
    stock = ROIAlign((7, 5), 0.25, sampling)
    fast = copy.deepcopy(stock)
    accelerate(fast)
    maps, corner = torch.randn(2, 3, 20, 30, requires_grad=True), torch.rand(60, 2) * 150 - 30
    sides = torch.rand(60, 2) ** 3 * 150 + 0.1
    rois = torch.cat([torch.randint(2, (60, 1)), corner, corner + sides], dim=1)
    assert_same(fast(maps, rois), stock(maps, rois), [[maps], [maps]])
    assert fast(maps, rois[:0]).shape == (0, 3, 7, 5)
