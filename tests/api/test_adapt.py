"""The main job, through the commands."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    SHRINK,
    TINY,
    changed,
    flat,
    results_of,
    run,
    trained_of,
    weights_of,
    write,
)

import sfod
from sfod.api import judging
from sfod.data.images import read_image
from sfod.demo import demo

FOG, CLEAR = "foggy_cityscapes_0.02_val", "cityscapes_val"


def python(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def test_source_training_then_adaptation_then_scoring(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sizes = SHRINK | {
        "SFOD.PRECISION": "float32",
        "MODEL.ANCHOR_GENERATOR.SIZES": [[12], [20], [32], [48], [64]],
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
        "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
        "DATASETS.TEST": [FOG, CLEAR],  # so small a detector may find nothing in fog
    }

    def options(config):
        return ["--config-file", ROOT / "configs" / config, *flat(sizes)]

    def train(config, *arguments):
        run("train", *options(config), *arguments)
        printed = capsys.readouterr()
        assert not printed.err
        return printed.out

    longer = ["SOLVER.BASE_LR", 0.005, "SFOD.OPTIMIZER", "adamw", "SOLVER.WARMUP_ITERS", 5]
    plain = [
        "SFOD.VIEWS",
        dict.fromkeys(["color_jitter", "grayscale", "blur"]),
        "SFOD.EMA",
        0,
        "SOLVER.MAX_ITER",
        150,
    ]
    train("source_cityscapes.yaml", "MODEL.WEIGHTS", "", *longer, *plain)
    assert "the source model" in train("sfod_foggy.yaml", "--eval-only")
    folder = tmp_path / "output/sfod_foggy"
    before = results_of(folder)[CLEAR]
    assert before["AP50"] == results_of(tmp_path / "output/source_cityscapes")[CLEAR]["AP50"] > 0
    script = ROOT / "tools/train_net.py"
    assert "adapted" in python(script, *options("sfod_foggy.yaml"), cwd=tmp_path)
    adapted, model = results_of(folder)[CLEAR], (folder / "model_final.pth").read_bytes()
    assert adapted["source"]["AP50"] == before["AP50"] == adapted["earlier"][0]["AP50"]
    assert results_of(folder)[FOG]["protocol"]["fog"] == "0.02"

    (folder / "results.json").unlink()
    assert "the finished run" in train("sfod_foggy.yaml", "--eval-only")
    again = results_of(folder)[CLEAR]
    assert all(again[key] == adapted[key] for key in ("AP50", "model", "selection"))
    assert (folder / "model_final.pth").read_bytes() == model


def test_target_labels_change_no_weight(source, data, tmp_path, monkeypatch):
    root = shutil.copytree(data, tmp_path / "data")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root))

    def weights(name):
        targets = ["foggy_cityscapes_0.02_train", "bdd100k_daytime_train"]
        overrides = {"SFOD.TARGET": targets, "SOLVER.MAX_ITER": 4, "SFOD.SURVEY_IMAGES": 4}
        sfod.adapt(TINY, source, targets[0], tmp_path / name, dataset=FOG, overrides=overrides)
        return trained_of(tmp_path / name)

    labeled = weights("labeled")
    shutil.rmtree(root / "cityscapes/gtFine/train")
    path = root / "bdd100k/labels/bdd100k_labels_images_train.json"
    entries = json.loads(path.read_text())
    write(path, [a | {"labels": b["labels"]} for a, b in zip(entries, entries[::-1])])
    masks = sorted((root / "cityscapes/gtFine/val").rglob("*instanceIds.png"))
    shutil.copy(masks[0], masks[1])
    assert not changed(labeled, weights("scrambled"))
    assert "roi_heads.box_head.fc1.weight" in changed(labeled, weights_of(source))


def test_the_export_runs_in_stock_detectron2_without_sfod(adapt, source, data, tmp_path):
    images = data / "cityscapes/leftImg8bit/val"
    folder = adapt(images=images)
    saved = torch.load(folder / "model_final.pth", weights_only=True)
    assert list(saved["model"]) == list(weights_of(source))
    assert (saved["classes"], saved["format_version"]) == (["person", "car", "truck", "bus"], 1)
    stock = sfod.config.training_config(TINY, ["MODEL.WEIGHTS", str(folder / "model_final.pth")])
    del stock["SFOD"]
    write(tmp_path / "stock.yaml", stock.dump())
    image = min(images.rglob("*.png"))
    code = (
        "import sys, cv2, logging, warnings\n"
        "sys.modules['sfod'] = None; warnings.simplefilter('ignore')\n"
        "logging.disable(logging.CRITICAL)\n"
        "from detectron2.config import get_cfg; from detectron2.engine import DefaultPredictor\n"
        "cfg = get_cfg(); cfg.merge_from_file('stock.yaml')\n"
        f"print(DefaultPredictor(cfg)(cv2.imread({str(image)!r}))['instances'].scores[:3].tolist())"
    )
    ours = json.loads(
        sfod.predict(TINY, folder / "model_final.pth", image, tmp_path / "p").read_text()
    )
    scores = [box["score"] for box in ours["annotations"][:3]]
    assert len(scores) == 3 and json.loads(python("-c", code, cwd=tmp_path)) == pytest.approx(
        scores, abs=0.01
    )


def test_python_does_what_the_command_does(adapt, source, fog, tmp_path):
    short = {"SOLVER.MAX_ITER": 3, "SOLVER.IMS_PER_BATCH": 2, "SFOD.SURVEY_IMAGES": 4}
    results = sfod.adapt(TINY, source, fog, tmp_path / "python", dataset=FOG, overrides=short)
    assert results == results_of(tmp_path / "python")
    assert not changed(trained_of(adapt()), trained_of(tmp_path / "python"))
    assert changed(trained_of(adapt("SEED", 1, output="other")), trained_of(tmp_path / "python"))


@pytest.mark.parametrize("batch", [1, 3])
def test_images_of_mixed_sizes_one_of_them_corrupt(adapt, fog, tmp_path, capsys, batch):
    pixels = read_image(next(fog.rglob("*.png"))).permute(1, 2, 0).numpy()
    for index, part in enumerate([pixels, pixels[:, :90], pixels[:40], np.zeros((3, 5), np.uint8)]):
        write(tmp_path / f"фото 1/{index}.png", part)
    write(tmp_path / "фото 1/<b>bad.jpg", "not a picture")
    folder = adapt("SOLVER.IMS_PER_BATCH", batch, "SOLVER.MAX_ITER", 5, images=tmp_path / "фото 1")
    assert "Skipped 1 unreadable image(s)" in capsys.readouterr().out
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;bad.jpg" in page and "<b>" not in page


def test_the_report_is_whole_and_keeps_names_as_text(adapt, capsys):
    classes = [
        "--classes",
        "<i>$x^{,car,[/red],bus",
        "SFOD.CLASS_MAP",
        "{person: '<i>$x^{', truck: '[/red]'}",
    ]
    folder = adapt("--dataset", FOG, "SOLVER.MAX_ITER", 11, *classes)
    page = (folder / "report.html").read_text(encoding="utf-8")
    for part in (
        "Precision-recall",
        "Mean target image",
        "Pseudo-label count",
        '"name": "generated_',
        "AP50 &lt;i&gt;",
    ):
        assert part in page
    assert "<i>" not in page and "http" not in page.replace("data:", "").split("base64")[0]
    assert "AP50 [/red]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--images", "nowhere/at all"], "nowhere/at all"),
        (["--weights", "gone.pth"], "Cannot find the weights"),
        (["--config-file", "gone.yaml"], "No config file at"),
        (["--dataset", "cityscape_val"], "Did you mean cityscapes_val"),
        (["--dataset", "foggy_cityscapes_0.01_val"], "beta_0.01.png"),
        (["--classes", "car,bus"], "needs 4 different names"),
        (["--method", "da_faster"], "not source-free"),
        (["--method", "source"], "No loss to train with"),
        (["SFOD.LOSSES.entrpy", "{}"], "Did you mean entropy"),
        (["SFOD.VIEWS.blur.radius", "1"], "It takes p, sigma"),
        (["SFOD.FROZEN", "head"], "parameters start with"),
        (["SFOD.ACCUMULATE", "4"], "does not divide"),
        (["INPUT.FORMAT", "BGR"], "trained with INPUT.FORMAT RGB"),
        (["MODEL.ROI_BOX_HEAD.FC_DIM", "8"], "fc1.weight [64, 512] for [8, 512]"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(adapt, arguments, message, capsys):
    assert not adapt(*arguments, status=1).exists()
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 5


def test_missing_data_and_weights_say_what_to_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DETECTRON2_DATASETS")
    shutil.copytree(ROOT / "configs", "configs")
    run("train", "--config-file", "configs/sfod_foggy.yaml", status=1)
    assert "--config-file configs/source_cityscapes.yaml" in capsys.readouterr().err
    run("train", "--config-file", "configs/source_cityscapes.yaml", status=1)
    error = capsys.readouterr().err
    assert (
        str(tmp_path / "datasets/cityscapes/leftImg8bit/train") in error
        and "trainvaltest.zip" in error
    )


def test_without_class_names_adapt_works_and_evaluate_asks(adapt, source, tmp_path, capsys):
    torch.save({"model": weights_of(source)}, tmp_path / "bare.pth")
    cfg = sfod.config.training_config(TINY, ["SFOD.CLASSES", [], "DATASETS.TRAIN", []])
    config = write(tmp_path / "bare.yaml", cfg.dump())
    weights = adapt(config=config, weights=tmp_path / "bare.pth") / "model_final.pth"
    run(
        "evaluate",
        "--config-file",
        config,
        "--weights",
        weights,
        "--dataset",
        FOG,
        "--output",
        tmp_path,
        status=1,
    )
    assert "--classes a,b" in capsys.readouterr().err


def test_list_is_current_and_needs_no_torch(tmp_path):
    code = "import sys, sfod_cli; sys.modules['torch'] = None; sfod_cli.main(['list'])"
    listed = python("-c", code, cwd=tmp_path)
    assert listed == python("-m", "sfod.cli.listing", cwd=tmp_path), "run `make list`"
    assert all(
        name in listed for name in ("mean_teacher", "super_target", "mmd", "bdd100k_night_train")
    )


def test_demo(tmp_path, capsys):
    brief = ["SOLVER.MAX_ITER", "2", "SFOD.SURVEY_IMAGES", "4"]
    scores = demo(str(tmp_path), overrides=brief, frames=(4, 4))
    assert scores["adapted model"] == results_of(tmp_path / "adapted")[FOG]["AP50"]
    assert "are generated" in capsys.readouterr().out


def test_the_benchmark_detector_gains_from_fog_statistics(real, tmp_path):
    model, fog = real / "models/bdd_day_r18_fpn", real / "data/bdd100k_fog"
    entries = json.loads((fog / "labels/bdd100k_labels_images_train.json").read_text())
    labels = write(tmp_path / "some.json", entries[:12])
    (tmp_path / "images").symlink_to(fog / "images/100k/train")
    classes = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]
    arguments = (f"{model}.yaml", f"{model}.pth", tmp_path / "images", tmp_path / "out", "adabn")
    (result,) = sfod.adapt(
        *arguments,
        classes=classes,
        dataset=labels,
        overrides={"SFOD.SURVEY_IMAGES": 6, "SFOD.GUARD": False},
    ).values()
    assert result["per_class_AP50"]["car"] > result["source"]["per_class_AP50"]["car"] + 2 > 40


@pytest.mark.parametrize(("guard", "passes"), [(True, 1), (False, 2)])
def test_a_source_model_that_is_kept_is_scored_once(adapt, monkeypatch, guard, passes):
    monkeypatch.setattr(judging, "digests", digests := mock.Mock(wraps=judging.digests))
    result = results_of(adapt("--dataset", CLEAR, "SFOD.GUARD", guard))[CLEAR]
    assert result["selection"].startswith("the source model") == guard
    assert digests.call_count == passes and result["source"]["AP50"] > 0
