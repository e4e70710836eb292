"""GPUs and bfloat16. These tests use a real GPU where there is one, and else `simulated_cuda`."""

import json
import sys
from itertools import islice
from unittest import mock

import pytest
import simulated_cuda as simulated
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes
from footage import Generated, write_coco
from simulated_cuda import CudaError, simulated_cuda
from stock_detectors import DETECTORS, FEW_BOXES, stock_detector
from support import TINY, changed, results_of, run, trained_of, weights_of

import sfod
import sfod.cli.commands
from sfod.config import adaptation_config
from sfod.engine.updater import Updater
from sfod.modeling import Learner
from sfod.modeling.adapters import RCNNPass
from sfod.modeling.build import build_plain
from sfod.modeling.fast.precision import precision

pytestmark = pytest.mark.usefixtures("shallow")

CUDA = ["MODEL.DEVICE", "cuda"]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.stack([x.sum(), torch.ones(())]),
        lambda x: torch.ones(3).add_(x),
        lambda x: x.long() @ x.long(),
        lambda x: F.interpolate(x.byte().view(1, 1, 1, 3), (2, 2), mode="bilinear"),
    ],
)
def test_the_simulation_refuses_what_cuda_refuses(fault):
    fault(torch.ones(3))
    with simulated_cuda(), pytest.raises(CudaError):
        fault(torch.ones(3, device="cuda"))


def test_the_simulation_finds_a_fault_planted_in_a_run(adapt, monkeypatch):
    def resize_integers(image, size):
        return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]

    monkeypatch.setattr(sfod.modeling.fusion, "resize", resize_integers)
    with simulated_cuda(), pytest.raises(CudaError, match="interpolate has no CUDA kernel"):
        adapt(*CUDA)


def test_every_command(gpu, source, sound, data, tmp_path, capsys):
    model, images = ["--config-file", TINY, "--weights", sound], data / "cityscapes/leftImg8bit/val"
    scored, brief = ["--dataset", "cityscapes_val"], ["SOLVER.MAX_ITER", 1, "SFOD.SURVEY_IMAGES", 2]
    benchmark = ["SFOD.TARGET", "cityscapes_val", "DATASETS.TEST", "cityscapes_val", *brief]
    benchmark += ["MODEL.WEIGHTS", sound, "--rules", "label_free", "--seeds", 1]
    small = [*brief, "INPUT.MIN_SIZE_TRAIN", [32], "INPUT.MIN_SIZE_TEST", 32]
    with gpu():
        run("adapt", *model, "--images", images, *scored, "--output", tmp_path / "adapt", *brief)
        run("evaluate", *model, *scored, "--output", tmp_path / "gpu")
        run("evaluate", *model, *scored, "--output", tmp_path / "online", "--online", "tent")
        run("predict", *model, "--images", images, "--output", tmp_path / "predict")
        run("train", "--config-file", TINY, "OUTPUT_DIR", tmp_path / "train", *brief)
        run("compare", "--config-file", TINY, "--methods", "tent", "--output", tmp_path, *benchmark)
        run("check")
        sfod.demo.demo(str(tmp_path / "demo"), overrides=[str(x) for x in small], frames=(2, 1))
    printed = capsys.readouterr().out
    assert "on cuda" in printed and "on cpu" not in printed and "CPU thread" not in printed
    run("evaluate", *model, *scored, "--output", tmp_path / "cpu", "MODEL.DEVICE", "cpu")
    on_gpu, on_cpu = (results_of(tmp_path / x)["cityscapes_val"]["AP50"] for x in ("gpu", "cpu"))
    assert on_cpu > 30 and on_gpu == pytest.approx(on_cpu, abs=1)


def test_a_guarded_run_collapses_rolls_back_and_resumes(gpu, adapt, sound, tmp_path, capsys):
    write_coco(tmp_path / "target", islice(Generated().ordinary("train"), 70))
    ruin = ["SOLVER.BASE_LR", 0.3, "SFOD.EMA", 0.1, "SFOD.METHOD.guarded.sample", 5]
    ruin += ["SOLVER.WARMUP_ITERS", 0]
    with gpu():
        adapt(*ruin, "SOLVER.MAX_ITER", 2, weights=sound, images=tmp_path / "target")
        folder = adapt(*ruin, "--resume", weights=sound, images=tmp_path / "target")
    assert "Training collapsed" in capsys.readouterr().out
    assert all(value.is_cpu for value in weights_of(folder).values())


DEFORMABLE = {"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, True, False, False]}
KINDS = {kind: (kind, {}) for kind in DETECTORS} | {
    "deformable": ("fpn", DEFORMABLE),
    "modulated": ("fpn", DEFORMABLE | {"MODEL.RESNETS.DEFORM_MODULATED": True}),
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_detector(gpu, name, adapt, tmp_path, data):
    kind, more = KINDS[name]
    _, before, files = stock_detector(kind, tmp_path, **more, **FEW_BOXES)
    brief = ["SOLVER.MAX_ITER", 1, "SFOD.SURVEY_IMAGES", 2, "SFOD.METHOD.guarded.sample", 2]
    with gpu():
        folder = adapt(
            *brief, "SFOD.METHOD.guarded.gains", [], **files, images=data / "pacs/photo/class 0"
        )
    assert any("backbone" in key for key in changed(before, trained_of(folder)))
    assert torch.load(folder / "resume.pth")["failed_steps"] == 0


@pytest.mark.parametrize("name", ["deformable", "modulated"])
def test_a_cpu_refuses_to_train_deformable_convolutions(name, adapt, tmp_path, capsys):
    _, _, files = stock_detector("fpn", tmp_path, **KINDS[name][1])
    assert not adapt("MODEL.DEVICE", "cpu", **files, status=1).exists()
    assert "a GPU, and MODEL.DEVICE is cpu" in capsys.readouterr().err


def test_processes_on_the_cpu_need_no_gpus(adapt, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(sfod.api.processes, "_launch", launch := mock.Mock())
    adapt("--num-gpus", 2, "MODEL.DEVICE", "cpu")
    assert "--nproc-per-node=2" in launch.call_args.args[1]


@pytest.mark.parametrize("pooler", ["ROIAlignV2", "ROIAlign", "ROIPool"])
def test_boxes_stay_float32_under_autocast(gpu, pooler):
    cfg, _ = adaptation_config(TINY, "", [*CUDA, "MODEL.ROI_BOX_HEAD.POOLER_TYPE", pooler])
    with gpu():
        pool = build_plain(cfg).roi_heads.box_pooler
        maps = (torch.arange(160, device="cuda") % 4).expand(1, 1, 8, -1).bfloat16()
        boxes = [Boxes(torch.tensor([[1099.0, 8, 1111, 38]], device="cuda"))]
        with torch.autocast("cuda", torch.bfloat16):
            pooled = pool([maps], boxes)
        torch.testing.assert_close(pooled.cpu(), pool([maps.float()], boxes).cpu())


def test_logits_keep_small_differences_under_autocast():
    model = build_plain(adaptation_config(TINY, "", ["MODEL.DEVICE", "cpu"])[0]).eval()
    model.roi_heads.box_predictor.cls_score.weight.data.zero_()
    model.roi_heads.box_predictor.cls_score.bias.data = 8 + torch.arange(5) / 1000
    detector = RCNNPass(model, [torch.rand(3, 64, 64) * 255])
    with torch.autocast("cpu", torch.bfloat16):
        logits = detector.rows(detector.sites(detector.windows, 1)).logits
    assert logits[0].tolist() == pytest.approx([8, 8.001, 8.002, 8.003, 8.004], abs=1e-5)


@pytest.mark.parametrize(
    ("method", "half"),
    [
        *(
            (x, "bfloat16")
            for x in ("default", "mean_teacher", "soap", "da_faster", "tent", "shot")
        ),
        ("mean_teacher", "float16"),
    ],
)
def test_half_precision_follows_float32(method, half, adapt, sound, data):
    """One SGD step on the CPU. Its losses and its direction must be nearly those of float32."""
    settings = ["--method", method, "SOLVER.MAX_ITER", 1, "SFOD.OPTIMIZER", "sgd"]
    settings += ["SOLVER.BASE_LR", 0.01, "SOLVER.WEIGHT_DECAY", 0, "SFOD.NORM.BLEND", 0]
    settings += ["MODEL.DEVICE", "cpu", "SFOD.EMA", 0.5, "SFOD.NORM.BATCH_STATISTICS", False]
    if method == "da_faster":
        settings += ["DATASETS.TRAIN", "cityscapes_train"]
    start, steps, losses = weights_of(sound), [], []
    for name in ("float32", half):
        options = {"weights": sound, "images": data / "cityscapes/leftImg8bit", "output": name}
        folder = adapt(*settings, "SFOD.PRECISION", name, **options)
        after, logged = weights_of(folder), json.loads((folder / "metrics.json").read_text())
        steps.append(torch.cat([(after[key] - value).flatten() for key, value in start.items()]))
        losses.append(sum(value for name, value in logged.items() if name.startswith("loss")))
    assert not torch.equal(*steps) and F.cosine_similarity(*steps, dim=0) > 0.7
    assert losses[1] == pytest.approx(losses[0], rel=0.2, abs=0.05)


def test_tent_changes_a_retinanet_in_bfloat16(adapt, tmp_path):
    _, before, files = stock_detector("retinanet", tmp_path)
    after = weights_of(adapt("--method", "tent", "SFOD.PRECISION", "bfloat16", **files))
    assert any(key.endswith("norm.weight") for key in changed(before, after))


def test_check_fails_where_a_step_does(monkeypatch, capsys):
    def missing(*arguments, **options):
        raise NotImplementedError("no kernel")

    monkeypatch.setattr(torch.Tensor, "backward", missing)
    run("check", status=1)
    assert "An adaptation step fails on" in capsys.readouterr().err


def test_a_cpu_with_bfloat16_uses_it(monkeypatch):
    cfg, _ = adaptation_config(TINY, "default")
    assert precision(cfg) == "float32"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert precision(cfg) == "bfloat16"


@pytest.mark.parametrize(("capability", "wanted"), [((7, 5), "float16"), ((6, 1), "float32")])
def test_a_gpu_without_bfloat16(capability, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert precision(adaptation_config(TINY, "default", CUDA)[0]) == wanted


def test_loss_scaling_backs_off_and_changes_no_step(adapt, monkeypatch):
    settings = ["--method", "mean_teacher", "SFOD.OPTIMIZER", "sgd", "SOLVER.MAX_ITER", 1]
    settings += ["SOLVER.BASE_LR", 0.01, "SFOD.PRECISION", "float16", "SFOD.EMA", 0]
    usual = adapt(*settings, output="usual")
    monkeypatch.setattr(sfod.engine.updater, "_FIRST_LOSS_SCALE", 2.0**22)
    high = adapt(*settings, output="high")
    state = torch.load(high / "resume.pth")
    assert state["failed_steps"] == 0 and 1 < state["loss_scale"] < 2**22
    torch.testing.assert_close(weights_of(high), weights_of(usual), atol=1e-4, rtol=0)


def test_a_batch_that_does_not_fit_is_split(adapt, monkeypatch, capsys):
    forward, most = Learner.forward, 1

    def limited(model, inputs):
        if model.training and len(inputs) > most:
            raise torch.OutOfMemoryError
        return forward(model, inputs)

    method = ["--method", "mean_teacher", "SOLVER.IMS_PER_BATCH", 4, "SFOD.NORM.BLEND", 0]
    split = adapt(*method, "SFOD.ACCUMULATE", 4, output="split")
    monkeypatch.setattr(Learner, "forward", limited)
    assert not changed(weights_of(adapt(*method)), weights_of(split))
    most = 0
    adapt(*method, output="refused", status=1)
    assert "does not fit into the GPU's memory" in capsys.readouterr().err


def test_a_default_step_hardly_waits_for_the_gpu(adapt, monkeypatch):
    """Counts sfod's and detectron2's reads of a value on the GPU, and their selections by mask."""
    check, step, waits = simulated._Rules.check, Updater.__call__, []

    def counting(rules, name, args, kwargs):
        on_gpu = check(rules, name, args, kwargs)
        masks = [x for x in simulated._tensors(args[1:2]) if x.dtype == torch.bool]
        reads = name in ("item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__")
        caller = sys._getframe(2).f_globals["__name__"]
        counted = caller.startswith(("sfod", "detectron2"))
        if on_gpu and counted and (reads or (name == "__getitem__" and masks)):
            waits.append(caller)
        return on_gpu

    def counted_step(*arguments):
        with mock.patch.object(simulated._Rules, "check", counting):
            return step(*arguments)

    monkeypatch.setattr(Updater, "__call__", counted_step)
    with simulated_cuda():
        adapt(*CUDA, "SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 4)
    assert 1 <= len(waits) <= 6, waits
