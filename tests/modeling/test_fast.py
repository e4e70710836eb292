"""The faster layers against PyTorch's and detectron2's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign, ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from stock_detectors import stock_detector
from torch import nn
from torchvision.models.resnet import Bottleneck

from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model
from sfod.losses import scale_gradient
from sfod.modeling.adapters import RCNNPass
from sfod.modeling.boxes import sample
from sfod.modeling.fast import accelerate
from sfod.modeling.fast.sampled_rpn import can_sample
from sfod.modeling.fast.separate_norms import FoldedNorm
from sfod.modeling.fast.shared_pass import SharedPass
from sfod.modeling.fast.winograd import winograd
from sfod.modeling.norms.batch_norm import thaw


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


@pytest.fixture
def fast_and_stock(tmp_path):
    """Builds one Faster R-CNN twice, with some settings."""
    _, _, files = stock_detector("fpn", tmp_path)

    def build(*settings):
        for fast in (True, False):
            overrides = [*settings, "SFOD.FAST_KERNELS", fast]
            cfg, weights, _ = open_model(files["config"], "", overrides, files["weights"])
            model = load_model(cfg, weights)
            assert can_sample(model.proposal_generator) == fast
            yield model

    return build


def random_images():
    torch.manual_seed(0)
    return [torch.rand(3, *size) * 255 for size in ((64, 96), (50, 70), (64, 64))]


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_an_rcnns_losses_when_every_anchor_and_roi_is_sampled(fast_and_stock, beta):
    boxes = Boxes(torch.tensor([[0.0, 0, 20, 18], [30, 20, 70, 50], [20, 5, 40, 25]]))
    labels = Instances((64, 96), gt_boxes=boxes, gt_classes=torch.tensor([0, 1, -1]))
    settings = ["MODEL.RPN.SMOOTH_L1_BETA", beta, "MODEL.RPN.LOSS_WEIGHT", 2.0]
    settings += ["MODEL.RPN.BATCH_SIZE_PER_IMAGE", 5000, "MODEL.RPN.POST_NMS_TOPK_TRAIN", 60]
    settings += ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 500]
    losses, parameters = [], []
    for model in fast_and_stock(*settings):
        with EventStorage():
            run = RCNNPass(model.train(), random_images())
            losses.append(run.supervised([labels, labels[1:], labels[:0]]))
        trained = (model.backbone.bottom_up.res5, model.proposal_generator, model.roi_heads)
        parameters.append([x for part in trained for x in part.parameters()])
    fast, stock = losses
    torch.testing.assert_close(fast, stock, rtol=1e-4, atol=0)
    assert_same(sum(fast.values()), sum(stock.values()), parameters, tolerance=2e-3)


def test_a_sample_has_its_share_of_foreground_and_is_random():
    torch.manual_seed(0)
    kinds = torch.tensor([[1] * 8 + [0] * 8, [1] + [0] * 15, [1] * 3 + [0] * 2 + [-1] * 11])
    chosen = set()
    for _ in range(20):
        indices, in_sample = sample(kinds == 1, kinds == 0, 8, 0.25)
        drawn = [row[own[kept]].tolist() for row, own, kept in zip(kinds, indices, in_sample)]
        assert drawn == [[1] * 2 + [0] * 6, [1] + [0] * 7, [1] * 2 + [0] * 2]
        chosen.update(indices[0].tolist())
    assert chosen == set(range(16))


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["MODEL.PROPOSAL_GENERATOR.MIN_SIZE", 12, "TEST.DETECTIONS_PER_IMAGE", 3],
    ],
)
@torch.no_grad()
def test_an_rcnns_proposals_and_detections(fast_and_stock, settings):
    results = []
    for model in fast_and_stock(*settings):
        RCNNPass(model, [torch.zeros(3, 32, 32)]).detections()  # leaves other anchors in the cache
        run = RCNNPass(model, random_images())
        found = [(x.pred_boxes.tensor, x.scores, x.pred_classes) for x in run.detections()]
        assert len(found[0][0])
        results.append([run.candidates(1), found])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("agnostic", [False, True])
def test_detections_leave_out_what_is_not_finite(agnostic):
    torch.manual_seed(0)
    stock = FastRCNNOutputLayers(
        ShapeSpec(4),
        box2box_transform=Box2BoxTransform((10, 10, 5, 5)),
        num_classes=3,
        cls_agnostic_bbox_reg=agnostic,
    )
    fast = copy.deepcopy(stock)
    accelerate(fast)
    corners = torch.rand(9, 2) * 40
    boxes = torch.cat([corners, corners + 20], dim=1).split([6, 0, 3])
    proposals = [Instances((50, 45), proposal_boxes=Boxes(own)) for own in boxes]
    logits, deltas = torch.randn(9, 4), torch.randn(9, 4 if agnostic else 12)
    logits[1, 0] = deltas[7, 1] = torch.nan
    results = [
        [(x.pred_boxes.tensor, x.scores, x.pred_classes) for x in found]
        for found, _ in (layer.inference((logits, deltas), proposals) for layer in (fast, stock))
    ]
    torch.testing.assert_close(*results)


def test_a_shared_pass_gives_each_loss_its_own_scale():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    x, scales = torch.randn(7, 3, requires_grad=True), (-0.1, 0.3)
    shared = SharedPass(network, x)
    fast = torch.cat([shared(scale) for scale in scales])
    stock = torch.cat([network(scale_gradient(x, scale)) for scale in scales])
    assert_same(fast, stock, [[x, *network.parameters()]] * 2)


def library_block():
    """A residual block as torchvision and timm write it, with norms that do something."""
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1), FrozenBatchNorm2d(16))
    block = Bottleneck(8, 4, downsample=shortcut, norm_layer=FrozenBatchNorm2d)
    block.is_from_library = True
    for value in block.buffers():
        value.copy_(torch.rand(value.shape) + 0.5)
    return block


@pytest.mark.parametrize("change", ["none", "copied", "thawed", "watched"])
def test_a_convolution_with_a_separate_norm(change):
    torch.manual_seed(0)
    stock, seen = library_block(), []
    fast = copy.deepcopy(stock)
    accelerate(fast)
    assert sum(isinstance(layer, FoldedNorm) for layer in fast.modules()) == 4
    assert fast.state_dict().keys() == stock.state_dict().keys()
    if change == "copied":
        fast, original = copy.deepcopy(fast), fast
        original.bn2.weight.zero_()
    if change == "thawed":
        thaw(fast)
    if change == "watched":
        for block in (fast, stock):
            block.bn2.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    x = torch.randn(2, 8, 9, 7, requires_grad=True)
    assert_same(fast(x), stock(x), [[x, m.conv1.weight, m.conv3.weight] for m in (fast, stock)])
    if change == "watched":
        torch.testing.assert_close(*seen)


def test_a_norm_that_only_stands_beside_a_convolution_is_not_folded():
    block = nn.ModuleDict({"conv1": nn.Conv2d(4, 4, 1), "bn2": FrozenBatchNorm2d(4)})
    block.is_from_library = True
    accelerate(block)
    assert type(block["bn2"]) is FrozenBatchNorm2d
