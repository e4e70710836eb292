"""What released versions stored keeps opening, and the recorded figures are those in the docs."""

import json
import shutil
from unittest import mock

import pytest
from results import tables
from support import ROOT, results_of, run

import sfod
from sfod.config import training_config


@pytest.fixture
def release(real, tmp_path):
    folder = shutil.copytree(
        real / "released/format-1", tmp_path / "v1", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    return folder


@pytest.mark.parametrize("config", ["detector.yaml", "config.yaml"])
def test_the_checkpoint_repeats_its_predictions(release, config, tmp_path):
    files = (release / config, release / "model_final.pth", release / "images", tmp_path / "out")
    path = sfod.predict(*files, draw=False, overrides={"MODEL.DEVICE": "cpu"})
    now, then = (json.loads(x.read_text()) for x in (path, release / "predictions.json"))
    assert (now["images"], now["categories"]) == (then["images"], then["categories"])
    for new, old in zip(now["annotations"], then["annotations"], strict=True):
        assert (new["image_id"], new["category_id"]) == (old["image_id"], old["category_id"])
        assert new["bbox"] == pytest.approx(old["bbox"], abs=0.02)
        assert new["score"] == pytest.approx(old["score"], abs=1e-4)


def test_the_dumped_config_is_still_an_experiment(release):
    cfg = training_config(release / "config.yaml")
    assert (cfg.SOLVER.MAX_ITER, cfg.SOLVER.BASE_LR, cfg.SFOD.EMA) == (100, 0.0002, 0.99)
    assert list(cfg.SFOD.LOSSES) == ["scored_boxes", "pseudo_boxes"]


def test_the_results_are_kept_when_a_score_joins_them(release):
    before = results_of(release)
    model = ["--config-file", release / "config.yaml", "--weights", release / "model_final.pth"]
    run("evaluate", *model, "--dataset", "bdd100k_val", "--output", release)
    after = results_of(release)
    assert after.pop("bdd100k_val")["AP50"] > 0 and after == before


def test_the_documented_extension_runs(release, monkeypatch):
    command = "adapt --config-file detector.yaml --weights model_final.pth --images images"
    command += " --output out --method mine.yaml SOLVER.MAX_ITER 2"
    monkeypatch.chdir(release)
    with mock.patch.dict(sfod.LOSSES), mock.patch.dict(sfod.VIEWS):
        run(*command.split())
    assert json.loads((release / "out/metrics.json").read_text())["loss_margin"] > 0


def test_the_results_page_holds_the_recorded_figures():
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert tables() and all(table in page for table in tables())
