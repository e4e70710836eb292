"""Every recipe trains, resumes and exports, shrunk, on each of its tasks."""

from contextlib import nullcontext

import pytest
import torch
from support import MODELS, TINY, changed, flat, run, settings_for, tasks_of, tensors_of, weights_of

from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model, read_weights
from sfod.config import adaptation_config, recipe_names
from sfod.data.catalog import target_files
from sfod.engine.inference import outputs
from sfod.engine.run import fit
from sfod.engine.updater import Updater
from sfod.methods import open_domains

pytestmark = pytest.mark.usefixtures("shallow")


@pytest.fixture(scope="module")
def train(source, tmp_path_factory):
    """Runs a recipe, from the result of the one that it is prepared by or else of `erm`."""
    root = tmp_path_factory.mktemp("recipes")

    def start(recipe, task):
        path = root / task / recipe / "model_final.pth"
        if not path.exists():
            call(recipe, task, path.parent)
        return path

    def call(recipe, task, folder, *overrides, device=nullcontext):
        settings = [*flat(settings_for(recipe, task)), "OUTPUT_DIR", str(folder), *overrides]
        cfg, _ = adaptation_config(
            MODELS[task], "", ["MODEL.DEVICE", "cpu", *settings, "MODEL.WEIGHTS", ""]
        )
        if cfg.SFOD.PREPARATION or (recipe != "erm" and task != "detection"):
            cfg.MODEL.WEIGHTS = str(start(cfg.SFOD.PREPARATION or "erm", task))
        elif task == "detection":
            cfg.MODEL.WEIGHTS = str(source)
        weights = read_weights(cfg.MODEL.WEIGHTS)
        classes = cfg.SFOD.CLASSES or [f"class {index}" for index in range(7)]
        with device():
            return cfg, weights, fit(cfg, weights, classes, open_domains(cfg, classes), resume=True)

    return call


@pytest.mark.parametrize(
    "recipe, task",
    [(r, t) for r in recipe_names() for t in tasks_of(r) if r != "foundation"],
)
def test_recipe(recipe, task, train, tmp_path, monkeypatch):
    cfg, start, outcome = train(recipe, task, tmp_path / "whole")
    exported = read_weights(outcome.weights.origin)
    assert not outcome.failed_steps and all(x.isfinite().all() for x in exported.state.values())

    # The export, under the model's own config, predicts as the trained model does.
    plain, _, _ = open_model(
        MODELS[task],
        "",
        [*flat(settings_for("adabn", task)), "MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu"],
    )
    files = target_files("pacs/photo")[:2]
    loaded, trained = (
        [tensors_of(output) for _, output in outputs(plain, model, files, "")]
        for model in (load_model(plain, exported), outcome.learner.exported)
    )
    torch.testing.assert_close(loaded, trained)

    if start.state is not None and exported.layers.keys() == start.layers.keys():
        keys = changed(start.state, exported.state)
        learnt = {key for key in keys if "running" not in key and "batches" not in key}
        assert keys and bool(learnt) == (recipe != "adabn")
        if recipe in ("tent", "rpl", "slr", "sentry", "s4t"):
            assert all(exported.state[key].dim() == 1 for key in learnt)
        if recipe in ("shot", "bufr", "gta"):
            assert task == "segmentation" or all(key.startswith("backbone.") for key in keys)

    if cfg.SOLVER.MAX_ITER and task == tasks_of(recipe)[0]:
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            step = Updater.__call__
            patch.setattr(Updater, "__call__", lambda *a: crash() if a[2] else step(*a))
            train(recipe, task, tmp_path / "parts", "SOLVER.CHECKPOINT_PERIOD", 1)
        train(recipe, task, tmp_path / "parts")
        assert not changed(exported.state, weights_of(tmp_path / "parts"))


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name != "foundation"])
def test_recipe_on_a_gpu_in_bfloat16(recipe, gpu, train, tmp_path):
    task = tasks_of(recipe)[-1]
    settings = ["MODEL.DEVICE", "cuda", "SFOD.PRECISION", "bfloat16"]
    if recipe != "target_norm":
        settings += ["SOLVER.MAX_ITER", 1]
    cfg, _, outcome = train(recipe, task, tmp_path, *settings, device=gpu)
    with gpu():
        model = load_model(cfg, read_weights(outcome.weights.origin))
        ((_, output),) = outputs(cfg, model, target_files("pacs/photo")[:1], "")
        assert all(value.isfinite().all() for value in tensors_of(output).values())
    assert not outcome.failed_steps


def crash():
    raise MemoryError


def test_bufr_frees_one_block_at_a_time(train, tmp_path):
    _, start, _ = train(
        "bufr", "classification", tmp_path, "SOLVER.MAX_ITER", 5, "SFOD.KEEP_PERIOD", 2
    )
    keys = changed(start.state, weights_of(tmp_path / "model_0000002.pth"))
    assert {key.split(".")[1] for key in keys if key.endswith("weight")} == {
        "conv1",
        "bn1",
        "layer1",
    }


@pytest.mark.parametrize(
    "recipe, overrides, message",
    [
        ("coral", ["DATASETS.TRAIN", "pacs/photo"], "at least two in DATASETS.TRAIN"),
        ("coral", ["SOLVER.IMS_PER_BATCH", 2], "must be at least 4"),
        ("erm", ["SOLVER.IMS_PER_BATCH", 3], "does not divide among 2 domains"),
        ("mixstyle", ["DATASETS.TRAIN", "pacs/photo", "SOLVER.IMS_PER_BATCH", 1], "at least 2"),
        ("mixstyle", ["SFOD.LAYERS.mixstyle.after", "[res9]"], "It has stem, res2"),
        ("mldg", ["SFOD.TARGET", "pacs/sketch"], "labelled images alone"),
        ("dson", [], "no source statistics"),
        ("transnorm", ["SFOD.TARGET", "[]", "SFOD.LAYERS.transnorm", "null"], "not source-free"),
        ("dualadapt", ["SFOD.TARGET", "pacs/sketch,pacs/photo"], "--num-gpus 3"),
    ],
)
def test_a_method_refuses_where_it_cannot_work(recipe, overrides, message, tmp_path, capsys):
    settings = settings_for(recipe, "classification") | {"MODEL.WEIGHTS": ""}
    config = MODELS["classification"]
    if recipe == "dson":
        config, settings = (
            TINY,
            settings_for(recipe, "detection") | {"MODEL.RESNETS.NORM": "FrozenBN"},
        )
    run(
        "train",
        "--config-file",
        config,
        *flat(settings),
        "OUTPUT_DIR",
        tmp_path / "out",
        *overrides,
        status=1,
    )
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
