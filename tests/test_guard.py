import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image
from support import changed, weights_of, write

import sfod
from sfod.methods.guard import Comparison, mirror_agreement


def detections(*rows):
    table = torch.tensor(rows).float()
    return [
        Instances(
            (99, 99), pred_boxes=Boxes(table[:, :4]), scores=table[:, 4], pred_classes=table[:, 5]
        )
    ]


def test_a_box_is_kept_by_one_of_its_class_in_its_place():
    boxes = [[10 * i, 0, 10 * i + 9, 9] for i in range(5)]
    before = detections(*([*box, score, 0] for box, score in zip(boxes, (0.9, 0.9, 0.9, 0.9, 0.4))))
    after = detections(
        [*boxes[0], 0.35, 0], [*boxes[1], 0.2, 0], [*boxes[2], 0.9, 1], [*boxes[4], 0.9, 0]
    )
    assert Comparison.of(before, after) == Comparison(before=4, kept=1, after=2)


def test_what_counts_as_collapse():
    cases = {(20, 10, 60): False, (20, 9, 20): True, (20, 20, 61): True, (9, 0, 30): False}
    assert {counts: Comparison(*counts).collapsed for counts in cases} == cases


@sfod.LOSSES.register()
def all_background(rows):
    return -rows.mean(rows.log_probs[:, -1])


def test_a_collapsed_run_ships_its_start(adapt, data, capsys):
    clear = {"images": data / "cityscapes/leftImg8bit"}
    sample = ["SFOD.SURVEY_IMAGES", 12]
    start = weights_of(adapt(*sample, "SOLVER.MAX_ITER", 0, output="start", **clear))
    assert changed(start, weights_of(adapt(*sample, output="sound", **clear)))
    assert "Training collapsed" not in capsys.readouterr().out
    ruin = ["SFOD.LOSSES.all_background", {"background": True, "weight": 99}, "SFOD.EMA", 0.1]
    folder = adapt(*sample, *ruin, "SOLVER.BASE_LR", 0.01, "SOLVER.MAX_ITER", 6, **clear)
    assert not changed(start, weights_of(folder))
    assert "the model from before training" in (folder / "report.html").read_text()


def test_stale_frozen_statistics_are_left_alone(adapt, source, data, tmp_path, capsys):
    state = weights_of(source)
    for key in [key for key in state if key.endswith("running_mean")]:
        layer = key.removesuffix("running_mean")  # the same function, from other statistics
        state[key] += 3 * (state[layer + "running_var"] + 1e-5).sqrt()
        state[layer + "bias"] += 3 * state[layer + "weight"]
    torch.save({"model": state}, tmp_path / "stale.pth")
    frozen = ["MODEL.RESNETS.NORM", "FrozenBN", "SFOD.SURVEY_IMAGES", 12]
    after = weights_of(
        adapt(*frozen, weights=tmp_path / "stale.pth", images=data / "cityscapes/leftImg8bit")
    )
    assert "are 0% the target's" in capsys.readouterr().out
    assert all(torch.equal(after[key], state[key]) for key in after if "running" in key)


def test_mirror_agreement():
    plain = detections([0, 0, 10, 10, 0.8, 0], [40, 0, 50, 10, 0.4, 0])
    mirrored = detections([89, 0, 99, 10, 0.5, 0], [49, 0, 59, 10, 0.2, 1])
    expected = 2 * 0.8 * 0.5 - (0.8**2 + 0.4**2 + 0.5**2 + 0.2**2) / 2
    assert mirror_agreement(plain, mirrored) == pytest.approx(expected)
    assert mirror_agreement(plain, [mirrored[0][:0]]) == pytest.approx(-0.4)


def test_statistics_move_where_they_undo_the_shift(adapt, source, data, tmp_path):
    for index, path in enumerate((data / "cityscapes/leftImg8bit").rglob("*.png")):
        write(tmp_path / f"pale/{index}.png", np.array(Image.open(path)) // 4 + 87)
    folder = adapt("SFOD.SURVEY_IMAGES", 12, "SOLVER.MAX_ITER", 0, images=tmp_path / "pale")
    assert "backbone.stem.conv1.norm.running_var" in changed(weights_of(folder), weights_of(source))
    assert "are 100% the target's" in torch.load(folder / "model_final.pth")["selection"]
