"""Users' own components, from outside the checkout."""

import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import ROOT, TINY, results_of, run, write

import sfod


def test_the_worked_example(source, fog, tmp_path):
    code, recipe, command = re.findall(
        r"```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
    )
    assert len((code + recipe + command).splitlines()) <= 25
    write(tmp_path / "mine.py", code), write(tmp_path / "mine.yaml", recipe)
    write(tmp_path / "detector.yaml", f"_BASE_: {TINY}")
    shutil.copy(source, tmp_path / "model.pth"), shutil.copytree(fog, tmp_path / "fog")
    arguments = [sys.executable, "-m", *shlex.split(command), "SOLVER.MAX_ITER", "2"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (
        "Importing mine.py" in done.stdout
        and "Imported mine.py" in (tmp_path / "out/log.txt").read_text()
    )
    assert re.search(r"loss_margin 0\.0\d+.*", (tmp_path / "out/log.txt").read_text())
    assert "loss_scored_boxes" in (tmp_path / "out/log.txt").read_text()


OTHERS = """
import torch, sfod
from detectron2.modeling import Backbone

@sfod.BACKBONES.register()
class one_layer(Backbone):
    def __init__(self, width):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, width, 8, 8)
        self._out_features, self._out_feature_strides = ["res3"], {"res3": 8}
        self._out_feature_channels = {"res3": width}

    def forward(self, x):
        return {"res3": self.conv(x)}

@sfod.DATASETS.register()
def listed(image, copies):
    car = {"bbox": [1, 1, 90, 90], "category": "car"}
    return [{"file_name": image, "annotations": [car]}] * copies

@sfod.LABELERS.register()
def best(detections, count):
    assert count == 3
    return sfod.modeling.meta_arch.mean_teacher.threshold(detections[:count], 0.0)

@sfod.DISCRIMINATORS.register()
def wide(channels, kernel):
    return torch.nn.Conv2d(channels, 1, kernel)

@sfod.METHODS.register()
class counting(sfod.Method):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("count", torch.tensor(start))

    def after_step(self, model, step):
        super().after_step(model, step)
        self.count += 1
"""


def test_every_other_kind(fog, tmp_path):
    settings = {
        "IMPORTS": [str(write(tmp_path / "others.py", OTHERS))],
        "RECIPE": "mean_teacher",
        "TARGET": ["listed"],
        "BACKBONES": {"one_layer": {"width": 5}},
        "DATASETS": {"listed": {"image": str(next(fog.rglob("*.png"))), "copies": 3}},
        "LABELER": {"best": {"count": 3}},
        "LOSSES": {"image_alignment": {}},
        "IMAGE_DISCRIMINATOR": {"wide": {"kernel": 2}},
        "METHOD": {"counting": {"start": 40}},
    }
    config = {
        "_BASE_": str(TINY),
        "MODEL": {"BACKBONE": {"NAME": "one_layer"}},
        "DATASETS": {"TRAIN": ["listed"], "TEST": ["listed"]},
        "SFOD": settings,
        "OUTPUT_DIR": str(tmp_path),
    }
    run("train", "--config-file", write(tmp_path / "all.yaml", config))
    state = torch.load(tmp_path / "resume.pth")
    assert state["method"]["count"] == 42
    assert state["model"]["image_discriminators.res3.weight"].shape == (1, 5, 2, 2)
    assert results_of(tmp_path)["listed"]["protocol"]["images"] == 3


def test_a_mistyped_need_is_refused(adapt, capsys):
    class Mistyped(sfod.losses.Loss):
        needs = ("techer",)

    with mock.patch.dict(sfod.LOSSES, mistyped=Mistyped):
        adapt("SFOD.LOSSES.mistyped", "{}", status=1)
    assert "unknown need 'techer'. Did you mean" in capsys.readouterr().err


def test_registering_again_replaces_only_ones_own_component():
    with mock.patch.dict(sfod.VIEWS):
        sfod.VIEWS.register("twice")(lambda image: 1)
        sfod.VIEWS.register("twice")(lambda image: 2)
        assert sfod.VIEWS.build("twice", {})(None) == 2
        with pytest.raises(sfod.SfodError, match="already registered"):
            sfod.VIEWS.register("blur")(lambda image: image)
