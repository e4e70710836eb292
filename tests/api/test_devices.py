"""GPUs and bfloat16. These tests use a real GPU where there is one, and else `simulated_cuda`."""

import json
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes
from footage import Generated, write_coco
from simulated_cuda import CudaError, simulated_cuda
from stock_detectors import DETECTORS, stock_detector
from support import TINY, changed, results_of, run, trained_of, weights_of

import sfod
import sfod.cli.commands
from sfod.config import adaptation_config
from sfod.modeling.adapters import RCNNPass
from sfod.modeling.build import build_plain
from sfod.modeling.fast.precision import uses_bfloat16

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
    model, images = ["--config-file", TINY, "--weights", sound], data / "cityscapes/leftImg8bit"
    scored, brief = ["--dataset", "cityscapes_val"], ["SOLVER.MAX_ITER", 1, "SFOD.SURVEY_IMAGES", 2]
    benchmark = ["SFOD.TARGET", "cityscapes_val", "DATASETS.TEST", "cityscapes_val", *brief]
    benchmark += ["MODEL.WEIGHTS", sound, "--rules", "label_free", "--seeds", 1]
    with gpu():
        run("adapt", *model, "--images", images, *scored, "--output", tmp_path / "adapt", *brief)
        run("evaluate", *model, *scored, "--output", tmp_path / "gpu")
        run("evaluate", *model, *scored, "--output", tmp_path / "online", "--online", "tent")
        run("predict", *model, "--images", images / "val", "--output", tmp_path / "predict")
        run("train", "--config-file", TINY, "OUTPUT_DIR", tmp_path / "train", *brief)
        run("compare", "--config-file", TINY, "--methods", "tent", "--output", tmp_path, *benchmark)
        run("check")
        sfod.demo.demo(str(tmp_path / "demo"), overrides=[str(x) for x in brief], frames=(2, 1))
    printed = capsys.readouterr().out
    assert "on cuda" in printed and "on cpu" not in printed and "CPU thread" not in printed
    run("evaluate", *model, *scored, "--output", tmp_path / "cpu", "MODEL.DEVICE", "cpu")
    on_gpu, on_cpu = (results_of(tmp_path / x)["cityscapes_val"]["AP50"] for x in ("gpu", "cpu"))
    assert on_cpu > 30 and on_gpu == pytest.approx(on_cpu, abs=1)


def test_a_guarded_run_collapses_rolls_back_and_resumes(gpu, adapt, sound, tmp_path, capsys):
    write_coco(tmp_path / "target", islice(Generated().ordinary("train"), 40))
    ruin = ["SOLVER.BASE_LR", 0.3, "SFOD.EMA", 0.1, "SFOD.METHOD.guarded.sample", 4]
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
    _, before, files = stock_detector(kind, tmp_path, **more)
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


@pytest.mark.parametrize("method", ["default", "mean_teacher", "soap", "da_faster", "tent", "shot"])
def test_bfloat16_follows_float32(method, adapt, sound, data):
    """One SGD step on the CPU. Its losses and its direction must be nearly those of float32."""
    settings = ["--method", method, "SOLVER.MAX_ITER", 1, "SFOD.OPTIMIZER", "sgd"]
    settings += ["SOLVER.BASE_LR", 0.01, "SOLVER.WEIGHT_DECAY", 0, "SFOD.NORM.BLEND", 0]
    settings += ["MODEL.DEVICE", "cpu", "SFOD.EMA", 0.5, "SFOD.NORM.BATCH_STATISTICS", False]
    if method == "da_faster":
        settings += ["DATASETS.TRAIN", "cityscapes_train"]
    start, steps, losses = weights_of(sound), [], []
    for precision in ("float32", "bfloat16"):
        options = {"weights": sound, "images": data / "cityscapes/leftImg8bit", "output": precision}
        folder = adapt(*settings, "SFOD.PRECISION", precision, **options)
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
    assert not uses_bfloat16(cfg)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert uses_bfloat16(cfg)
