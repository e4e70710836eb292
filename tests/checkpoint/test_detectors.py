"""The detectors and weight files that users bring."""

import os
import pickle
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from omegaconf import OmegaConf
from stock_detectors import DETECTORS, FEW_BOXES, stock_detector
from support import TINY, changed, trained_of, weights_of

from sfod.checkpoint.weights import load_model, read_weights
from sfod.config import training_config

pytestmark = pytest.mark.usefixtures("shallow")


@pytest.mark.parametrize("method", ["default", "mean_teacher", "soap", "tent"])
@pytest.mark.parametrize("kind", DETECTORS)
def test_a_stock_detector_adapts_and_still_runs(kind, method, adapt, data, tmp_path):
    cfg, before, files = stock_detector(kind, tmp_path, **FEW_BOXES)
    low = []
    if method in ("default", "mean_teacher"):  # so that random weights give some labels
        low = ["SFOD.LABELER.threshold.score", 0.2]
    brief = ["SOLVER.MAX_ITER", 2, "SFOD.SURVEY_IMAGES", 2]
    images = data / "cityscapes/leftImg8bit_foggy/val"
    folder = adapt("--method", method, *low, *brief, **files, images=images)
    after = trained_of(folder)
    assert any(key.endswith("weight") for key in changed(before, after))
    if kind == "cascade" and method in ("default", "mean_teacher"):
        stages = {f"roi_heads.box_predictor.{stage}.cls_score.weight" for stage in range(3)}
        assert stages <= changed(before, after)
    assert torch.load(folder / "resume.pth")["failed_steps"] == 0
    cfg.MODEL.WEIGHTS = str(folder / "model_final.pth")
    model = build_model(cfg).eval()
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    found = model([{"image": torch.full((len(cfg.MODEL.PIXEL_MEAN), 64, 96), 99)}])[0]["instances"]
    assert len(found) and found.has("pred_masks") == cfg.MODEL.MASK_ON


def test_folded_statistics_are_left_alone_and_adabn_refuses(adapt, tmp_path, capsys):
    _, before, files = stock_detector("fpn", tmp_path)
    after = weights_of(adapt("--method", "mean_teacher", **files))
    assert not any("norm" in key for key in changed(before, after))
    assert "without the statistics step" in capsys.readouterr().out
    adapt("--method", "adabn", **files, output="refused", status=1)
    assert "folded into their scales" in capsys.readouterr().err


def test_frozen_bn_with_real_statistics_adapts_like_live_bn(adapt):
    live = weights_of(adapt("--method", "adabn"))
    frozen = weights_of(
        adapt("--method", "adabn", "MODEL.RESNETS.NORM", "FrozenBN", output="frozen")
    )
    assert set(frozen) == {key for key in live if "num_batches" not in key}
    assert all(torch.allclose(value, live[key], atol=1e-4) for key, value in frozen.items())


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "maker", ["adaptive_teacher", "aldi", "ddp", "bare", "compiled", "trainer_state"]
)
def test_the_teacher_is_taken_from_other_tools_checkpoints(maker, source, tmp_path):
    teacher = weights_of(source)
    student = {key: value * 0 for key, value in teacher.items()}
    content = {
        "adaptive_teacher": {
            "model": prefixed("modelTeacher.", teacher | {"D_img.conv1.weight": torch.ones(1)})
            | prefixed("modelStudent.", student)
        },
        "aldi": {
            "model": student,
            "ema": prefixed("model.", teacher | {"img_align.model.0.bias": torch.ones(1)}),
        },
        "ddp": {"model": prefixed("module.", teacher), "best": np.float64(3)},
        "bare": teacher,
        "compiled": prefixed(
            "module._orig_mod.",
            {key.replace("backbone.", "backbone._orig_mod."): x for key, x in teacher.items()},
        ),
        "trainer_state": {
            "model": teacher,
            "trainer": {"betas": OmegaConf.create([0.9, 0.999]), "history": np.arange(3.0)},
            "cfg": get_cfg(),
            "arguments": Namespace(output=Path("out"), counts=defaultdict(list, a=[1])),
        },
    }[maker]
    torch.save(content, tmp_path / "w.pth")
    model = load_model(
        training_config(TINY, ["MODEL.DEVICE", "cpu"]), read_weights(str(tmp_path / "w.pth"))
    )
    assert not changed(model.state_dict(), teacher)


def test_a_caffe2_imagenet_backbone_starts_source_training(tmp_path):
    cfg = training_config(TINY, ["MODEL.RESNETS.NORM", "FrozenBN", "MODEL.DEVICE", "cpu"])
    trunk = load_model(cfg, read_weights(""), trained=False).backbone.state_dict()
    arrays = {key: np.full(value.shape, 0.5, np.float32) for key, value in trunk.items()}
    (tmp_path / "R.pkl").write_bytes(pickle.dumps({"model": arrays, "matching_heuristics": True}))
    model = load_model(cfg, read_weights(str(tmp_path / "R.pkl")), trained=False)
    assert all(value.eq(0.5).all() for value in model.backbone.state_dict().values())


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["w.pth", "w.pkl"])
def test_weights_run_no_code(name, adapt, tmp_path, capsys):
    with (tmp_path / name).open("wb") as file:
        (torch.save if name == "w.pth" else pickle.dump)(
            {"model": MakesAFolder(tmp_path / "ran")}, file
        )
    adapt(weights=tmp_path / name, status=1)
    assert "mkdir" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_damaged_and_newer_files_are_refused(adapt, source, tmp_path, capsys):
    (tmp_path / "cut.pth").write_bytes(source.read_bytes()[:999])
    torch.save({"model": weights_of(source), "format_version": 2}, tmp_path / "new.pth")
    torch.save({key: value / 0 for key, value in weights_of(source).items()}, tmp_path / "nan.pth")
    for name, message in {"cut": "damaged", "new": "newer sfod", "nan": "Not finite"}.items():
        adapt(weights=tmp_path / f"{name}.pth", status=1)
        assert message in capsys.readouterr().err
