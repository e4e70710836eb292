import math
from itertools import chain

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import build_model
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import EventStorage
from pytest import approx
from support import ROOT, SHRINK, TINY, changed, flat, weights_of
from torch import nn

import sfod
from sfod import SfodError
from sfod.checkpoint.pretrained import load_backbone
from sfod.config import adaptation_config
from sfod.data.super_target import SuperTarget
from sfod.modeling import Step
from sfod.modeling.adapters.segmenter import Grid
from sfod.modeling.build import build_plain
from sfod.modeling.meta_arch.da_faster import Side
from sfod.modeling.meta_arch.mean_teacher import threshold
from sfod.modeling.meta_arch.view_pipeline import Views
from sfod.modeling.norms.batch_norm import measure_statistics, statistics_layers, thaw

FPN = ROOT / "configs/models/r50_fpn.yaml"


@pytest.fixture(autouse=True)
def storage():
    torch.manual_seed(0)
    with EventStorage():
        yield


def config(method, *overrides, path=FPN):
    shrink = [] if path == TINY else flat(SHRINK)
    return adaptation_config(path, method, [*shrink, "MODEL.DEVICE", "cpu", *overrides])[0]


def learner(method, *overrides, path=FPN):
    cfg = config(method, *overrides, path=path)
    return sfod.modeling.Learner(cfg, build_plain(cfg))


def image(height=64, width=96, labeled=False):
    record = {"image": torch.randint(256, (3, height, width), dtype=torch.uint8)}
    truth = {"gt_boxes": Boxes(torch.tensor([[8.0, 8, 40, 40]])), "gt_classes": torch.tensor([1])}
    return record | ({"instances": Instances((height, width), **truth)} if labeled else {})


def filled(*values):
    return [torch.full((3, 4 + i, 6), value) for i, value in enumerate(values)]


@pytest.mark.parametrize("estimator, mean", [("dataset", 0.9), ("batch", 0.6), ("running", 0.4)])
def test_super_target_estimators(estimator, mean):
    view = SuperTarget(beta=0.8, estimator=estimator, size=(8, 8))
    view.prepare(lambda: filled(0.8, 1.0))
    view.observe(filled(0.1, 0.3))
    view.observe(filled(0.5, 0.7))
    assert torch.allclose(view(torch.ones(3, 5, 7)), torch.tensor(0.8 + 0.2 * mean))


def test_super_target_is_a_picture_and_refuses_a_batch_of_one():
    view, ramp = SuperTarget(beta=0.5, size=(2, 4)), (torch.arange(4.0) / 4).expand(3, 2, 4)
    view.prepare(lambda: [ramp])
    assert view(torch.zeros(3, 2, 4))[0, 0].tolist() == [0, 0.125, 0.25, 0.375]
    with pytest.raises(SfodError, match="perturbs nothing"):
        learner("soap", "SFOD.VIEWS.super_target.estimator", "batch", "SOLVER.IMS_PER_BATCH", 1)


def test_boxes_follow_crops_and_rescaling():
    pixels = torch.zeros(3, 100, 200)
    pixels[0, 45:55, 90:110] = 255
    views = Views({"rescale": {"scale": [0.7, 0.7]}, "crop": {"area": [0.5, 0.5]}}, True, 1)
    run = sfod.modeling.adapters.RCNNPass(None, *views([pixels]))
    ys, xs = (run.images[0][0] > 127).nonzero().T.numpy()
    box = run.to_view(torch.tensor([[90.0, 45, 110, 55]]), 0)
    assert box[0].tolist() == approx([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], abs=1)
    assert run.to_plain(box, 0)[0].tolist() == approx([90, 45, 110, 55])


def test_a_segmenters_rows_are_the_pixels_of_the_window():
    model = learner("tent", path=ROOT / "configs/models/r50_sem_seg.yaml").eval()
    run = model.run(model.student, [image(64, 96), image(32, 32)])
    rows = run.rows(Grid(torch.tensor([[16.0, 8, 48, 24], [0, 0, 32, 16]]), (4, 8)))
    logits = model.student.sem_seg_head.layers(run.maps).permute(0, 2, 3, 1)
    expected = torch.stack([logits[0, 2:6, 4:12], logits[1, :4, :8]]).flatten(0, 2)
    assert torch.allclose(rows.logits, expected, atol=1e-4)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.BatchNorm2d(1))

    def passes(self, *batches):
        model = self

        class Run:
            def __init__(self, values):
                self.padded = ImageList.from_tensors(
                    [torch.tensor([[v]]) for v in values], pad_value=99
                )

            model, domains, announce = None, (), sfod.modeling.adapters.Pass.announce
            maps = property(lambda self: model.backbone(self.padded.tensor))

        return map(Run, batches)


@pytest.mark.parametrize("blend, mean, variance", [(1, 4, 5), (0.25, 1, 2)])
def test_adabn_pools_moments_without_padding(blend, mean, variance):
    model = Normed().eval()
    measure_statistics(model, model.passes([[1.0, 3.0], [5.0]], [[7.0]]), 0, blend)
    layer = model.backbone[0]
    assert (layer.running_mean.item(), layer.running_var.item()) == approx((mean, variance))


def test_which_statistics_are_the_sources():
    frozen = nn.Sequential(FrozenBatchNorm2d(2), FrozenBatchNorm2d(2))
    frozen[1].running_mean += 1
    assert list(statistics_layers(frozen)) == ["1"]
    x = torch.randn(2, 2, 3, 3)
    before = frozen(x)
    thaw(frozen)
    assert torch.allclose(frozen(x), before) and list(statistics_layers(frozen)) == ["1"]
    assert list(statistics_layers(frozen.append(nn.BatchNorm2d(2)))) == ["2"]


def test_the_teacher_is_a_moving_average_and_stays_in_evaluation_mode():
    model = learner("mean_teacher").train()
    for network, value in ((model.teacher, 1.0), (model.student, 3.0)):
        for tensor in network.state_dict().values():
            tensor.fill_(value)
    model.update_teacher(0.75)
    floats = [x for x in model.plain_state().values() if x.is_floating_point()]
    assert all(x.eq(1.5).all() for x in floats) and not model.teacher.training


def test_labeller_marks_doubtful_boxes_as_ignored():
    found = Instances(
        (9, 9), pred_boxes=Boxes(torch.ones(3, 4)), pred_classes=torch.tensor([2, 1, 0])
    )
    found.scores = torch.tensor([0.9, 0.3, 0.06])
    assert threshold(found, 0.5, 0.1).gt_classes.tolist() == [2, -1]
    assert threshold(found, 0.5).gt_classes.tolist() == [2]


def test_an_ignored_region_is_not_taught_as_background():
    model = learner("mean_teacher")
    run = model.run(model.student, [image()])
    proposals = run.candidates(99)[0]

    def losses(boxes):
        classes = torch.full((len(boxes),), -1)
        return run.supervised([Instances((64, 96), gt_boxes=Boxes(boxes), gt_classes=classes)])

    taught, ignored = losses(proposals[:0]), losses(proposals)
    assert taught["loss_cls"] > 0 and ignored["loss_cls"] == 0
    assert ignored["loss_rpn_cls"] < 0.99 * taught["loss_rpn_cls"]


def test_the_adapter_detects_what_detectron2_does():
    model, inputs = learner("mean_teacher").eval(), [image(), image(50, 70)]
    with torch.no_grad():
        ours, stock = (
            model.run(model.teacher, inputs).detections(),
            model.teacher.inference(inputs, None, False),
        )
    for a, b in zip(ours, stock):
        assert len(a) and torch.allclose(a.pred_boxes.tensor, b.pred_boxes.tensor, atol=1e-3)


@pytest.mark.parametrize("name", ["MeanTeacherRCNN", "DAFasterRCNN"])
def test_detectron2_builds_loads_trains_and_runs_the_meta_architectures(name, source, tmp_path):
    cfg = get_cfg()
    sfod.add_sfod_config(cfg)
    cfg.merge_from_file(str(TINY))
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", name, "MODEL.DEVICE", "cpu"])
    model = build_model(cfg)
    DetectionCheckpointer(model).load(str(source))
    assert not changed(model.plain_state(), weights_of(source))
    losses = model([image(labeled=True), image(), image(48, 48)])
    assert len(losses) > 4 and all(loss.isfinite() for loss in losses.values())
    assert model.eval()([image()])[0]["instances"].has("pred_boxes")

    torch.save({"model": dict(list(weights_of(source).items())[1:])}, tmp_path / "short.pth")
    with pytest.raises(SfodError, match=r"Missing: backbone.stem.conv1.weight"):
        DetectionCheckpointer(model).load(str(tmp_path / "short.pth"))


def test_a_checkpoint_without_starting_weights_starts_from_its_teacher():
    state = learner("mean_teacher", path=TINY).state_dict()
    model = learner("mean_teacher", "SFOD.START_FRACTION", 0.5, path=TINY)
    model.load_state_dict(state, strict=False)
    assert not changed(model.start.state_dict(), model.teacher.state_dict())


def alignment(method, term, path, **arguments):
    """A model with one alignment term, and a function for that term's loss on a fixed batch."""
    off = dict.fromkeys(
        ["image_alignment", "instance_alignment", "alignment_consistency", "soft_pseudo_label"]
    )
    discriminators = [
        "SFOD.IMAGE_DISCRIMINATOR.pointwise.std",
        0.1,
        "SFOD.INSTANCE_DISCRIMINATOR.mlp",
        {"hidden": [8], "dropout": 0},
    ]
    torch.manual_seed(0)
    model = learner(
        method, "SFOD.LOSSES", off | {term: {"weight": 1} | arguments}, *discriminators, path=path
    )
    inputs = [image(), image(50, 70), *[image(40, 96, True)] * (method == "da_faster")]
    return model, lambda: model.objective(Step(model, inputs))[f"loss_{term}"]


@pytest.mark.parametrize("path", [TINY, FPN], ids=["single", "fpn"])
@pytest.mark.parametrize(
    "method, term, names, factor",
    [
        *(
            (m, t, ["reversal"], -1)
            for m in ("da_faster", "soap")
            for t in ("image_alignment", "instance_alignment")
        ),
        ("da_faster", "alignment_consistency", ["image_scale", "instance_scale"], 1),
    ],
)
def test_signs_of_the_adversarial_gradients(method, term, names, factor, path, monkeypatch):
    def gradients():
        model, loss = alignment(method, term, path, **dict.fromkeys(names, 0.25))
        loss().backward()
        discriminators = [
            *model.image_discriminators.parameters(),
            *model.instance_discriminators.parameters(),
        ]
        stem = next(model.student.parameters())
        return stem.grad, torch.cat(
            [p.grad.flatten() for p in discriminators if p.grad is not None]
        )

    detector, discriminators = gradients()
    monkeypatch.setattr("sfod.modeling.meta_arch.da_faster.scale_gradient", lambda x, scale: x)
    true_detector, true_discriminators = gradients()
    assert true_discriminators.any() and torch.allclose(
        discriminators, true_discriminators, atol=1e-5
    )
    assert (detector - factor * 0.25 * true_detector).norm() < 1e-4 * true_detector.norm()


@pytest.mark.parametrize("path", [TINY, FPN], ids=["single", "fpn"])
def test_alignment_values_with_constant_discriminators(path):
    def value(term):
        model, loss = alignment("da_faster", term, path)
        for discriminators, bias in (
            (model.image_discriminators.values(), 1.0),
            (model.instance_discriminators, -2.0),
        ):
            for discriminator in discriminators:
                (
                    nn.init.zeros_(discriminator[-1].weight),
                    nn.init.constant_(discriminator[-1].bias, bias),
                )
        return loss().item()

    p, q = 1 / (1 + math.exp(-1)), 1 / (1 + math.exp(2))
    assert value("image_alignment") == approx(-(math.log(p) + math.log(1 - p)) / 2, 1e-5)
    assert value("instance_alignment") == approx(-(math.log(q) + math.log(1 - q)) / 2, 1e-5)
    assert value("alignment_consistency") == approx(p - q, 1e-4)


def test_discriminators_never_see_padding():
    model = learner("da_faster")
    step = Step(model, [image(64, 96), image(30, 41), image(labeled=True)])
    shapes = [[tuple(x.shape[2:]) for x in level] for level in Side(step, 0).image_logits(1)]
    assert shapes[0] == [(16, 24), (8, 11)] and shapes[4] == [(1, 2), (1, 1)]
    assert len(model.instance_discriminators) == 4


@pytest.mark.parametrize("method", ["soap", "da_faster"])
@pytest.mark.parametrize("second_size", [(50, 70), (30, 41)])
def test_a_gpu_gives_each_image_the_domain_logits_of_a_cpu(gpu, method, second_size):
    model, inputs = learner(method), [image(50, 70), image(*second_size)]
    model.views.steps.clear()
    wanted = Side(Step(model, inputs), 0).image_logits(1)
    with gpu():
        model.to("cuda")
        found = Side(Step(model, inputs), 0).image_logits(1)
        found = [[x.cpu() for x in level] for level in found]
    for own, other in zip(chain(*found), chain(*wanted), strict=True):
        assert own.shape == other.shape
        assert (own - other).abs().max() <= 0.02 * other.abs().max()  # cuDNN computes in TF32


@pytest.mark.parametrize(
    ("target_size", "settings", "batches"),
    [
        ((64, 96), [], [2]),
        ((30, 41), [], [1, 1]),
        ((64, 96), ["MODEL.RESNETS.NORM", "BN", "SFOD.NORM.BATCH_STATISTICS", True], [1, 1]),
    ],
)
def test_both_domains_share_a_pass_where_that_changes_nothing(target_size, settings, batches):
    model, inputs = learner("da_faster", *settings), [image(labeled=True), image(*target_size)]
    seen, results = [], []
    model.student.backbone.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    for model.fast_kernels in (True, False):
        torch.manual_seed(1)
        losses = model(inputs)
        smoothing = model.student.backbone.fpn_output2.weight
        results.append([losses, torch.autograd.grad(sum(losses.values()), smoothing)])
    assert seen == [*batches, 1, 1]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("second_size", "shared_pass"), [((64, 96), True), ((32, 32), False)])
def test_target_images_get_no_detection_loss(second_size, shared_pass):
    model, labeled, seen = learner("da_faster"), image(labeled=True), []
    model.fast_kernels = shared_pass  # which rounds differently, so both runs take it or neither
    for target in (image(), image(*second_size)):
        torch.manual_seed(1)
        losses = model([labeled, target])
        seen.append([losses[f"loss_{n}"].item() for n in ("cls", "box_reg", "rpn_cls", "rpn_loc")])
    assert seen[0] == seen[1]


def test_soap_leaves_the_rpn_regressor_and_teacher_without_gradient():
    model = learner("soap")
    sum(model([image(), image()]).values()).backward()
    idle = {name for name, p in model.student.named_parameters() if p.grad is None}
    assert idle == {
        n for n, _ in model.student.named_parameters() if "rpn_head" in n or "bbox_pred" in n
    }
    assert all(p.grad is None for p in model.teacher.parameters())


def test_soft_labels_cost_nothing_while_the_student_agrees():
    model = learner(
        "mean_teacher",
        "SFOD.VIEWS",
        dict.fromkeys(sfod.VIEWS),
        "SFOD.LOSSES",
        {"soft_pseudo_label": {"background": True}, "soft_boxes": {}},
    )
    losses = model([image(), image(50, 70)])
    assert (losses["loss_soft_pseudo_label"].item(), losses["loss_soft_boxes"].item()) == approx(
        (0, 0), abs=1e-5
    )


def test_timm_weights_compute_the_same_in_detectron2s_resnet():
    import timm

    reference = timm.create_model("resnet18", num_classes=0).eval()
    for tensor in reference.parameters():
        nn.init.normal_(tensor, 0.02, 0.05)
    model = build_plain(
        adaptation_config(ROOT / "configs/models/r18_sem_seg.yaml", "", ["MODEL.DEVICE", "cpu"])[0]
    )
    load_backbone(model, reference.state_dict(), "resnet18")
    x = torch.randn(1, 3, 64, 64)
    assert torch.allclose(
        model.eval().backbone.bottom_up(x)["res5"], reference.forward_features(x), rtol=1e-3
    )
