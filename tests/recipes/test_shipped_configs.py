"""Every shipped config and loss trains and is scored, shrunk, on generated data."""

import math

import pytest
from support import (
    ROOT,
    SHRINK,
    TINY,
    changed,
    flat,
    losses_for,
    results_of,
    run,
    trained_of,
    weights_of,
)

from sfod.config.yaml_files import read_yaml

pytestmark = pytest.mark.usefixtures("shallow")

CONFIGS = ROOT / "configs"
DOMAINS = {  # source config, labelled source, target
    "detection": (TINY, "cityscapes_train", "foggy_cityscapes_0.02_val"),
    "classification": (CONFIGS / "source_pacs.yaml", "pacs/photo", "pacs/sketch"),
    "segmentation": (CONFIGS / "source_camvid.yaml", "camvid/day_train", "camvid/dusk_val"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Runs a shipped config once, after the source config whose result it starts from."""
    root = tmp_path_factory.mktemp("configs")

    def train(name):
        if not (root / name).exists():
            start = read_yaml(CONFIGS / f"{name}.yaml")["MODEL"]["WEIGHTS"]
            start = "" if start.startswith("timm://") else train(start.split("/")[1])
            settings = SHRINK | {
                "MODEL.WEIGHTS": start,
                "SFOD.GUARD": False,
                "OUTPUT_DIR": root / name,
            }
            run("train", "--config-file", CONFIGS / f"{name}.yaml", *flat(settings))
        return root / name / "model_final.pth"

    return train


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("*.yaml")))
def test_config(name, trained):
    (result,) = results_of(trained(name).parent).values()
    assert math.isfinite(next(iter(result.values())))
    if "source" in result:
        assert changed(weights_of(result["source"]["model"]), trained_of(trained(name).parent))


@pytest.fixture
def on_task(source, trained, tmp_path):
    """Adapts a task's source model and returns the keys that changed."""

    def call(task, *arguments, labeled=False):
        config, train, target = DOMAINS[task]
        weights = source if task == "detection" else trained(config.stem)
        sizes = {k: v for k, v in SHRINK.items() if task != "detection" or k.startswith("S")}
        options = [
            "--config-file",
            config,
            "--weights",
            weights,
            "--images",
            target,
            "--output",
            tmp_path,
        ]
        run(
            "adapt",
            *options,
            *flat(sizes),
            "SFOD.GUARD",
            False,
            *["DATASETS.TRAIN", train] * labeled,
            *arguments,
        )
        assert all(value.isfinite().all() for value in weights_of(tmp_path).values())
        return changed(weights_of(weights), weights_of(tmp_path))

    return call


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("task", DOMAINS)
def test_every_loss_at_once(task, precision, on_task, tmp_path):
    names = losses_for(task)
    losses = {name: {"weight": 0.01} for name in names}
    settings = [
        "SFOD.LOSSES",
        losses,
        "SFOD.EMA",
        0.5,
        "SFOD.PRECISION",
        precision,
        "SOLVER.MAX_ITER",
        1,
    ]
    assert on_task(task, "--method", "tent", *settings, labeled=True)
    logged = (tmp_path / "metrics.json").read_text()
    assert all(f'"loss_{name}' in logged for name in names)
