"""`sfod suggest`, and training on the labels that come of it."""

import json
import shutil

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from support import TINY, detections, run

from sfod.methods.active_learning import most_informative


@pytest.fixture
def suggest(sound, data, tmp_path):
    def call(count, *arguments, images=data / "cityscapes/leftImg8bit", output="s", status=0):
        model = ["--config-file", TINY, "--weights", sound, "--teacher", "none"]
        options = ["--images", images, "--count", count, "--output", tmp_path / output]
        run("suggest", *model, *options, *arguments, status=status)
        return tmp_path / output

    return call


def test_the_choice_prefers_doubt_and_variety():
    box = [0, 0, 9, 9]
    found = {
        0: detections(*[[*box, 0.99, 0]] * 9),  # an uncertainty of 0.09 in class 0
        1: detections(*[[*box, 0.5, 0]] * 4),  # 1 in class 0
        2: detections(*[[*box, 0.5, 0]] * 3),  # 0.75, which adds √1.75 - 1 = 0.32 after image 1
        3: detections([*box, 0.5, 1]),  # 0.25 in class 1, which adds 0.5
    }
    noise = torch.randn(4, 1, 6, 8, generator=torch.Generator().manual_seed(0)) * 99
    thumbnails = dict(enumerate(noise))
    assert most_informative(found, thumbnails, 2, 3) == [1, 3, 2]
    assert most_informative(found, thumbnails | {3: noise[1]}, 2, 4) == [1, 2, 0]


def test_suggested_labels_open_as_coco_and_in_adapt(suggest, adapt, sound, data, capsys):
    folder = suggest(3)
    coco = COCO(folder / "labels.json")
    assert sorted(x["file_name"] for x in coco.imgs.values()) == sorted(
        path.name for path in (folder / "images").iterdir()
    )
    assert len(coco.imgs) == 3 and coco.anns
    assert [x["name"] for x in coco.cats.values()] == ["person", "car", "truck", "bus"]
    # The boxes are in the pixels of the files, which are larger than the detector's input.
    scoring = ["--dataset", "cityscapes_train", "--dataset", folder / "labels.json"]
    trained = adapt("--labels", folder / "labels.json", *scoring, weights=sound)
    results = json.loads((trained / "results.json").read_text())
    assert results[str(folder / "labels.json")]["source"]["AP50"] > 50
    assert "3 labelled and 8 unlabelled" in (out := capsys.readouterr().out)
    assert "its scores will be too high" in out


def test_duplicates_are_not_suggested_and_equal_names_are_kept_apart(suggest, data, tmp_path):
    first, second = sorted((data / "cityscapes/leftImg8bit").rglob("*.png"))[:2]
    for folder, image in zip("abc", (first, first, second)):
        (tmp_path / "target" / folder).mkdir(parents=True)
        shutil.copy(image, tmp_path / "target" / folder / "frame.png")
    copies = sorted((suggest(3, images=tmp_path / "target") / "images").iterdir())
    assert {Image.open(x).tobytes() for x in copies} == {
        Image.open(x).tobytes() for x in (first, second)
    }
    assert len(copies) == 2


def test_corrected_labels_are_never_replaced(suggest, capsys):
    path = suggest(1) / "labels.json"
    path.write_text("corrected")
    suggest(1, status=1)
    assert path.read_text() == "corrected" and "already exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([0], "between 1 and"),
        ([99], "between 1 and"),
        ([1, "SOLVER.MAX_ITER", 5], "trains nothing"),
    ],
)
def test_refusals(suggest, arguments, message, capsys):
    assert not suggest(*arguments, status=1).exists()
    assert message in capsys.readouterr().err
