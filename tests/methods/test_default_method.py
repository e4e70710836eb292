"""The default method: its statistics, its labels and its draws."""

import copy
import math
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.structures import Instances
from experiments import fold
from PIL import Image
from stock_detectors import FEW_BOXES, stock_detector
from support import TINY, changed, detections, run, trained_of, weights_of, write

from sfod.checkpoint.weights import load_model, read_weights
from sfod.config import adaptation_config, training_config
from sfod.data.haze import dehaze, look_hazy
from sfod.data.loader import Draw, Loader, PseudoLabeledLoader
from sfod.data.views import Focus
from sfod.engine.alarms import Alarms
from sfod.methods import Consensus
from sfod.methods.default import consensus, dehazing, teacher
from sfod.methods.default.agreement import FlipConsistency, consensus_ap, flip_consistency
from sfod.methods.default.dehazing import learn_dehazing
from sfod.methods.default.draws import draw_images
from sfod.methods.default.statistics import (
    Consistencies,
    _restorations,
    choose_statistics,
    fills_only_empty_images,
    invents_boxes,
    prefers_dehazing,
)
from sfod.methods.default.teacher import choose_scale
from sfod.methods.teachers import own_teachers
from sfod.methods.teachers.huggingface import HuggingFaceTeacher
from sfod.modeling import Learner
from sfod.modeling.adapters import RCNNPass
from sfod.modeling.boxes import sample_rois
from sfod.modeling.detection_losses import scored_targets
from sfod.modeling.fusion import fuse
from sfod.modeling.norms.batch_norm import rebase, statistics_layers
from sfod.solver.schedule import count_steps


def selection(folder):
    return torch.load(folder / "model_final.pth")["selection"]


@pytest.fixture
def clear(data):
    return data / "cityscapes/leftImg8bit"


@pytest.fixture
def pale(clear, tmp_path):
    for index, path in enumerate(sorted(clear.rglob("*.png"))):
        write(tmp_path / f"pale/{index}.png", np.array(Image.open(path)) // 4 + 87)
    return tmp_path / "pale"


def test_fusion_averages_boxes_and_counts_a_miss_as_zero():
    first = detections([0, 0, 10, 10, 0.9, 0], [50, 50, 60, 60, 0.4, 0])
    second = detections([2, 0, 12, 10, 0.3, 0], [0, 0, 10, 10, 0.2, 1])
    fused = fuse([first, second])
    assert fused.scores.tolist() == pytest.approx([0.6, 0.2, 0.1])
    assert fused.pred_classes.tolist() == [0, 0, 1]
    assert fused.pred_boxes.tensor[0].tolist() == pytest.approx([0.5, 0, 10.5, 10])
    assert len(fuse([detections(), detections()])) == 0


def test_targets_are_the_matched_scores_with_the_rest_background():
    labels = detections([0, 0, 10, 10, 0.6, 0], [0, 0, 10, 12, 0.2, 1], [0, 0, 10, 9, 0.3, 0])
    boxes = torch.tensor([[0.0, 0, 10, 11], [0, 0, 30, 30]])
    probs, wanted = scored_targets(boxes.expand(2, -1, -1), [labels, detections()], 2)
    assert probs[0].flatten().tolist() == pytest.approx([0.6, 0.2, 0.2, 0, 0, 1])
    assert wanted[0].tolist() == [[0, 0, 10, 10], [0, 0, 30, 30]]
    assert probs[1].tolist() == [[0, 0, 1]] * 2 and wanted[1].equal(boxes)


def test_rois_are_sampled_as_detectron2_does_and_spare_ignored_regions():
    on_object, ignored, background = [0.0, 0, 10, 10], [20.0, 0, 30, 10], [40.0, 0, 50, 10]
    proposals = torch.tensor([on_object, ignored, background] * 9 + [[0.0] * 4] * 3)  # padded
    for count, objects, others in [(8, 2, 6), (20, 5, 9), (99, 10, 9)]:
        rois, in_sample = sample_rois(proposals, proposals[:1], proposals[1:2], count, 0.25)
        assert rois[in_sample].tolist() == [on_object] * objects + [background] * others


@pytest.mark.parametrize(
    "settings, images, steps",
    [
        ([], 20, 100),
        ([], 1000, 500),
        ([], 10**5, 600),
        (["SOLVER.IMS_PER_BATCH", 8], 1000, 250),
        (["SOLVER.MAX_ITER", 600], 20, 600),
    ],
)
def test_the_schedule_follows_the_images_unless_it_is_given(settings, images, steps):
    assert count_steps(adaptation_config(TINY, "default", settings)[0], images) == steps


def test_early_stages_take_a_higher_learning_rate(adapt):
    groups = torch.load(adapt("SOLVER.MAX_ITER", 1) / "resume.pth")["optimizers"][0]["param_groups"]
    assert groups[1]["lr"] == pytest.approx(3 * groups[0]["lr"]) and groups[0]["lr"] > 0


def test_the_ema_teacher_votes_late_and_in_the_minority(monkeypatch):
    monkeypatch.setattr(own_teachers, "detect", lambda run: [detections([0, 0, 9, 9, 0.8, 1])])
    record = {"detections": detections([0, 0, 9, 9, 0.4, 0])}
    for progress, scores in [(0.7, [0.4]), (0.8, [0.3, 0.2])]:
        own_teachers.EmaTeacher().join(mock.MagicMock(progress=progress), [record])
        assert record["detections"].scores.tolist() == pytest.approx(scores)


@pytest.mark.parametrize("teacher", ["ema", "views"])
def test_each_own_teacher_changes_what_is_learnt(adapt, sound, teacher):
    common = ["SOLVER.MAX_ITER", 4, "SFOD.GUARD", False]
    with_it = adapt(*common, weights=sound)
    without = adapt(*common, f"SFOD.TEACHERS.{teacher}", "null", weights=sound, output="without")
    assert changed(weights_of(with_it), weights_of(without))


def test_fixed_labels_follow_the_loaders_flips_and_sizes(tmp_path):
    picture = np.zeros((100, 100, 3), np.uint8)
    picture[20:40, 10:30] = 255
    cfg = training_config(TINY, ["INPUT.MIN_SIZE_TRAIN", [50]])
    target = Loader(cfg, ["unused.png", str(write(tmp_path / "a.png", picture))])
    draw = Draw(target.files[1], detections([10, 20, 30, 40, 1, 0]))
    batch = next(PseudoLabeledLoader(target, [draw]).training(8))
    boxes = [tuple(record["detections"].pred_boxes.tensor[0].int().tolist()) for record in batch]
    assert set(boxes) == {(5, 10, 15, 20), (35, 10, 45, 20)}
    assert all(record["image"][0, 15, box[0] + 5] == 255 for record, box in zip(batch, boxes))


def test_rare_classes_are_drawn_more_but_a_stray_box_is_not():
    box = [0, 0, 9, 9]
    found = {
        3: detections(*[[*box, 1, 0]] * 246),  # worth 246 / 256^¾ = 3.844
        5: detections(*[[*box, 1, 1]] * 6),  # 6 / 16^¾ = 0.75
        7: detections([*box, 0.25, 2], [*box, 0.1, 1]),  # 0.0625 / 10.06^¾ = 0.011
        9: detections(),
    }
    assert Counter(draw_images(found, 100, 1)) == {3: 83, 5: 17}
    assert Counter(draw_images(found, 100, 0.8)) == {3: 72, 5: 18, 7: 5, 9: 5}
    assert draw_images({2: detections(), 1: detections()}, 4, 1) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    "height, objects, band",
    [
        (400, (340, 400), (200, 400)),
        (400, (20, 380), (0, 400)),
        (256, (236, 256), (96, 256)),
        (100, (85, 100), (0, 100)),
    ],
)
def test_focus_keeps_the_rows_of_the_objects_and_at_least_160(height, objects, band):
    focus, image = Focus(), torch.zeros(3, height, 100)
    assert focus(image) is image
    found = detections([0, objects[0], 10, objects[1], 0.9, 0])
    focus.aim([Instances((height, 100), **found.get_fields())])
    assert focus(image)[1] == (0, band[0], 100, band[1])


@pytest.mark.parametrize("lead, chosen", [(1.5, ""), (2.5, "blend")])
def test_new_statistics_must_win_by_two_confident_boxes(lead, chosen):
    # Where both views find the same n boxes, the net flip consistency is n.
    source, blend = (FlipConsistency(n, n) for n in (9, 9 + lead))
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(1))
    model[0].running_mean.fill_(0.5)
    candidates = [("blend", blend, model.state_dict())]
    with mock.patch("sfod.methods.default.statistics._blends", return_value=candidates):
        result = choose_statistics(model, lambda _: Consistencies(source, source), list, 1, [1], [])
    assert result == chosen


def test_flip_consistency():
    plain = detections([0, 0, 10, 10, 0.8, 0], [40, 0, 50, 10, 0.4, 0])
    flipped = detections([0, 0, 10, 10, 0.5, 0], [40, 0, 50, 10, 0.2, 1])
    total = (0.8**2 + 0.4**2 + 0.5**2 + 0.2**2) / 2
    found = flip_consistency([plain], [flipped], [1])
    assert (*found, found.net, found.ratio) == pytest.approx((0.4, total, 0.8 - total, 0.4 / total))
    both = flip_consistency([plain, plain], [flipped, flipped[:0]], [1, 3])
    assert both == pytest.approx((0.4, total + 3 * 0.4))


@pytest.mark.parametrize(
    "candidate, invents",
    [
        ((188, 200), False),  # twice the boxes, at a ratio of 0.94
        ((184, 200), True),  # at 0.92
        ((80, 105), False),  # hardly any are new
        ((260, 260), True),
    ],
)
def test_added_boxes_must_be_few_and_consistent(candidate, invents):
    assert invents_boxes(FlipConsistency(*candidate), FlipConsistency(96, 100)) == invents


def test_a_gain_must_show_where_the_source_model_finds_objects_too():
    def found(overall, occupied):
        return Consistencies(FlipConsistency(overall, overall), FlipConsistency(occupied, occupied))

    candidates = [found(10.9, 8), found(14.4, 9.5), found(14.4, 9.7), found(900, 12)]
    assert [fills_only_empty_images(x, found(10, 8)) for x in candidates] == [
        False,
        True,
        False,
        False,
    ]
    assert not fills_only_empty_images(found(900, 0), found(1, 0))


def test_consensus_ap_pays_once_for_a_box_and_charges_for_junk():
    reference = [detections([0, 0, 10, 10, 1, 0], [50, 0, 60, 10, 0.5, 0])]
    found = detections([0, 0, 10, 10, 0.9, 0], [0, 0, 10, 11, 0.8, 0], [50, 0, 60, 10, 0.7, 0])
    expected = 100 * (1 + 0.25 * 1.25 / 3) / 1.25
    assert consensus_ap([found], reference, [1]) == pytest.approx(expected)
    assert consensus_ap([found[:0]], reference, [1]) == 0


def test_a_box_on_an_empty_image_counts_as_often_as_such_images_occur():
    car, invented = detections([0, 0, 10, 10, 1, 0]), detections([0, 0, 10, 10, 1, 0])
    assert consensus_ap([invented, car], [detections(), car], [9, 1]) == pytest.approx(10)


def test_the_scale_is_the_largest_that_the_detector_follows():
    agreement = {1: 80, 1.5: 69, 1.25: 70, 1.1: 80}.get
    assert choose_scale(agreement, [1.1, 1.5, 1.25]) == 1.25
    assert choose_scale(agreement, [1.5]) == 1


@pytest.mark.parametrize("images, rate", [(20, 0.2), (999, 1)])
def test_few_images_teach_no_more_than_four_epochs(images, rate):
    method = Consensus()
    method.cfg = training_config(TINY, ["SOLVER.MAX_ITER", 100, "SOLVER.IMS_PER_BATCH", 4])
    method.labels = dict.fromkeys(range(images))
    assert method.rate(0) == pytest.approx(rate)


def test_unreadable_images_are_never_drawn(adapt, clear, tmp_path, capsys):
    for index, path in enumerate(sorted(clear.rglob("*.png"))):
        write(tmp_path / f"some/{index}.png", np.array(Image.open(path)) if index % 3 else "junk")
    folder = adapt("SOLVER.MAX_ITER", 8, images=tmp_path / "some")
    labels = torch.load(folder / "resume.pth")["method"]["_extra_state"]["labels"]
    files = sorted((tmp_path / "some").iterdir())
    assert labels and all(int(files[index].stem) % 3 for index in labels)
    assert "Skipped 4 unreadable" in capsys.readouterr().out


def test_stale_frozen_statistics_are_left_alone(adapt, source, clear, tmp_path):
    state = weights_of(source)
    for key in [key for key in state if key.endswith("running_mean")]:
        layer = key.removesuffix("running_mean")  # the same function, from other statistics
        state[key] += 3 * (state[layer + "running_var"] + 1e-5).sqrt()
        state[layer + "bias"] += 3 * state[layer + "weight"]
    torch.save({"model": state}, tmp_path / "stale.pth")
    frozen = ["MODEL.RESNETS.NORM", "FrozenBN", "SFOD.SURVEY_IMAGES", 12]
    after = trained_of(adapt(*frozen, weights=tmp_path / "stale.pth", images=clear))
    assert all(torch.equal(after[key], state[key]) for key in after if "running" in key)


def test_statistics_move_where_they_undo_the_shift(adapt, sound, pale):
    folder = adapt("SFOD.SURVEY_IMAGES", 12, "SOLVER.MAX_ITER", 0, images=pale, weights=sound)
    assert "backbone.stem.conv1.norm.running_var" in changed(weights_of(folder), weights_of(sound))
    assert "are 100% the target's" in selection(folder)


@pytest.fixture
def folded(sound, tmp_path):
    """The source detector as the model zoo would ship it."""
    return fold(sound, tmp_path / "folded.pth")


def test_rebasing_stores_statistics_and_changes_no_output(folded):
    cfg = training_config(TINY, ["MODEL.RESNETS.NORM", "FrozenBN", "MODEL.DEVICE", "cpu"])
    model, images = load_model(cfg, read_weights(str(folded))), [torch.rand(3, 32, 32) * 255]
    before = RCNNPass(model, images).maps
    assert not statistics_layers(model)
    rebase(model, [RCNNPass(model, images)], 1)
    assert statistics_layers(model)
    torch.testing.assert_close(RCNNPass(model, images).maps, before, atol=1e-3, rtol=1e-3)


def test_source_training_gives_frozen_norms_real_statistics(folded, clear, tmp_path):
    frozen = ["MODEL.RESNETS.NORM", "FrozenBN", "MODEL.DEVICE", "cpu"]
    start = ["MODEL.WEIGHTS", folded, "SOLVER.MAX_ITER", 0, "OUTPUT_DIR", tmp_path / "out"]
    run("train", "--config-file", TINY, *frozen, *start)
    cfg = training_config(TINY, frozen)
    files = (folded, tmp_path / "out/model_final.pth")
    before, after = (load_model(cfg, read_weights(str(path))) for path in files)
    loader = Loader(cfg, sorted(map(str, (clear / "train").rglob("*.png"))))
    images = [loader.load(index)["image"] for index in range(len(loader))]
    first, passes = after.backbone.stem.conv1, [RCNNPass(x, images) for x in (before, after)]
    inputs = torch.conv2d(passes[1].padded.tensor, first.weight, None, first.stride, first.padding)
    torch.testing.assert_close(first.norm.running_mean, inputs.mean((0, 2, 3)), atol=1e-3, rtol=0)
    torch.testing.assert_close(passes[1].maps, passes[0].maps, atol=1e-3, rtol=1e-3)


def test_dehazing_undoes_the_scattering_model():
    scene = torch.rand(3, 96, 192, generator=torch.Generator().manual_seed(0)) * 180
    scene[0, ::2, ::2], scene[:, :16] = 0, 200  # something black in every patch, below the sky
    hazy = 0.4 * scene + 0.6 * 200
    # A twentieth of the haze stays: 0.4 / (1 - 0.95 * 0.6) of the contrast comes back.
    assert (dehaze(hazy) - (200 + (scene - 200) * 40 / 43))[:, 24:].abs().max() < 0.01
    assert (dehaze(scene) - scene)[:, 24:].abs().max() < 0.01
    assert all(dehaze(torch.full((3, 1, 5), x)).eq(x).all() for x in (0.0, 255.0))


def test_what_looks_hazy():
    scene = torch.rand(3, 96, 192, generator=torch.Generator().manual_seed(0)) * 255
    hazy = 0.4 * scene + 0.6 * 200
    assert look_hazy([hazy.byte(), *[scene] * 3]) and not look_hazy([hazy, *[scene] * 4])
    assert not look_hazy([scene / 8]) and not look_hazy([])


@pytest.mark.parametrize(
    "dehazed, statistics, wanted",
    [(120, 100, True), (120, 125, True), (120, 127, False), (101, 100, False)],
)
def test_dehazing_must_beat_the_source_and_match_the_statistics(dehazed, statistics, wanted):
    found = [Consistencies(*[FlipConsistency(n, n)] * 2) for n in (dehazed, statistics, 100)]
    assert prefers_dehazing(*found) == wanted


def test_the_teachers_see_dehazed_images_and_the_student_few(adapt, detr, fog, monkeypatch):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    seen = {"own": [], "outside": [], "student": []}

    def spy(owner, name, kind, images):
        original = getattr(owner, name)

        def call(*arguments):
            seen[kind].append(images(*arguments).float().std(dim=(1, 2)).mean())
            return original(*arguments)

        monkeypatch.setattr(owner, name, call)

    spy(teacher, "detect", "own", lambda run, *_: run.images[0])
    spy(HuggingFaceTeacher, "detect", "outside", lambda _, image, name: image)
    spy(Learner, "forward", "student", lambda _, inputs: inputs[0]["image"])
    settings = ["--teacher", detr, "SFOD.TEACHERS.huggingface.short_side", 64]
    settings += ["SFOD.METHOD.guarded.sample", 1]  # the sample's labels are not made again
    adapt(*settings, "SOLVER.MAX_ITER", 1)
    seen["own"].clear()
    folder = adapt(*settings, "SOLVER.MAX_ITER", 8, "--resume")  # which labels more images
    hazy = [
        torch.tensor(np.array(Image.open(x))).float().std((0, 1)).mean() for x in fog.rglob("*.png")
    ]
    assert min(seen["own"] + seen["outside"]) > max(hazy)
    assert 0 < sum(x > max(hazy) for x in seen["student"]) < len(seen["student"]) / 2
    assert seen["own"] and torch.load(folder / "resume.pth")["failed_steps"] == 0


def test_the_first_stages_learn_to_undo_haze_and_keep_clear_weather(sound, clear):
    cfg = training_config(TINY, ["MODEL.DEVICE", "cpu"])
    source, model = (load_model(cfg, read_weights(str(sound))) for _ in range(2))
    loader = Loader(cfg, sorted(map(str, clear.rglob("*.png"))))
    hazy = [0.4 * loader.load(index)["image"] + 0.6 * 200 for index in range(len(loader))]
    learn_dehazing(model, RCNNPass, hazy[2:] * 2)

    @torch.no_grad()
    def error(network, images):
        wanted = RCNNPass(source, [dehaze(x) for x in hazy[:2]]).maps["res3"]
        return (RCNNPass(network, images).maps["res3"] - wanted).square().mean()

    before = error(source, hazy[:2])
    assert error(model, hazy[:2]) < before / 2
    assert error(model, [dehaze(x) for x in hazy[:2]]) < before / 2
    assert not any("running" in key for key in changed(source.state_dict(), model.state_dict()))


def test_a_varied_crop_is_enlarged_and_has_a_gamma_for_each_channel():
    crop = torch.full((3, 4, 4), 255.0)
    crop[:, :2, :2] = 255 / 16
    draws = [2, math.log(0.5), 0, math.log(0.5), math.log(2)]  # gammas of 1/2, 1/4 and 1
    varied = dehazing._vary(crop, mock.Mock(**{"uniform.side_effect": draws}))
    wanted = torch.tensor([255 / 4, 255 / 2, 255 / 16])[:, None, None].expand(3, 4, 4)
    torch.testing.assert_close(varied, wanted)


def test_varied_crops_keep_the_first_stages_working_on_other_colours(sound, clear, monkeypatch):
    cfg = training_config(TINY, ["MODEL.DEVICE", "cpu"])
    source = load_model(cfg, read_weights(str(sound)))
    loader = Loader(cfg, sorted(map(str, clear.rglob("*.png"))))
    hazy = [0.4 * loader.load(index)["image"] + 0.6 * 200 for index in range(len(loader))]
    colours = 255 * torch.rand(8, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    others = list(torch.nn.functional.interpolate(colours, 64, mode="bilinear"))

    def drift():
        model = copy.deepcopy(source)
        learn_dehazing(model, RCNNPass, hazy * 2)
        before, after = (RCNNPass(x, others).maps["res3"] for x in (source, model))
        return (after - before).square().mean().item()

    varied = drift()
    monkeypatch.setattr(dehazing, "_vary", lambda crop, draw: crop)
    assert varied < drift() * 2 / 3


@pytest.mark.usefixtures("shallow")
def test_masks_are_held_to_the_student_that_undoes_haze(adapt, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    _, _, files = stock_detector("mask", tmp_path, **FEW_BOXES)
    still = ["SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0, "SFOD.GUARD", False]
    folder = adapt(*still, **files)
    state = torch.load(folder / "resume.pth")["model"]
    student, held_to = (
        {key.removeprefix(part): x for key, x in state.items() if key.startswith(part)}
        for part in ("student.", "head_distillation.start.")
    )
    assert "learnt to undo haze" in selection(folder) and not changed(student, held_to)


@pytest.mark.parametrize(
    "settings, moved",
    [
        ([], {"stem", "res2", "res3"}),
        (["MODEL.BACKBONE.FREEZE_AT", 2], {"res3"}),
        (["SFOD.FROZEN", ["stem", "res2", "res3"]], set()),
    ],
)
def test_undoing_haze_leaves_frozen_stages_alone(adapt, folded, monkeypatch, settings, moved):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    monkeypatch.setattr(teacher, "choose_statistics", lambda *_: "")
    brief = ["MODEL.RESNETS.NORM", "FrozenBN", "SFOD.GUARD", False, "SOLVER.BASE_LR", 0]
    folder = adapt(*brief, *settings, "SOLVER.MAX_ITER", 1, weights=folded)
    assert {key.split(".")[1] for key in changed(weights_of(folder), weights_of(folded))} == moved
    assert ("learnt to undo haze" in selection(folder)) == bool(moved)


def test_undoing_haze_runs_on_a_gpu_in_bfloat16(gpu, adapt, monkeypatch):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    with gpu():
        folder = adapt("SFOD.PRECISION", "bfloat16", "SFOD.GUARD", False, "SFOD.SURVEY_IMAGES", 2)
    assert "learnt to undo haze" in selection(folder)
    assert torch.load(folder / "resume.pth")["failed_steps"] == 0


def test_no_held_out_image_or_copy_of_one_teaches_dehazing(adapt, fog, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    monkeypatch.setattr(consensus, "learn_dehazing", learn := mock.Mock())
    for name in ("first", "second"):
        shutil.copytree(fog, tmp_path / "twice" / name)
    folder = adapt("SOLVER.MAX_ITER", 64, "SFOD.SURVEY_IMAGES", 99, images=tmp_path / "twice")
    held_out = torch.load(folder / "resume.pth")["guard"]["sample"]["held_out"]
    trainable = len(list(fog.rglob("*.png"))) - len(held_out)
    assert held_out and len(learn.call_args.args[2]) == 2 * trainable


def test_no_image_is_labelled_twice(adapt, fog, monkeypatch):
    joined, join = Counter(), teacher.ConsensusTeacher._join

    def counting(self, batch, own):
        joined.update(record["file_name"] for record in batch)
        return join(self, batch, own)

    monkeypatch.setattr(teacher.ConsensusTeacher, "_join", counting)
    state = torch.load(adapt() / "resume.pth")
    assert state["method"]["_extra_state"]["labels"] and set(joined.values()) == {1}


def test_a_resumed_run_does_not_learn_to_undo_haze_again(adapt, monkeypatch):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    monkeypatch.setattr(consensus, "learn_dehazing", learn := mock.Mock())
    adapt("SOLVER.MAX_ITER", 1)
    adapt("SOLVER.MAX_ITER", 2, "--resume")
    assert learn.call_count == 1


def test_without_the_statistics_step_the_student_sees_no_dehazed_image(adapt, monkeypatch):
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *_: True)
    monkeypatch.setattr(consensus, "dehaze_some", dehaze_some := mock.Mock())
    adapt("SFOD.NORM.BLEND", 0, "SFOD.GUARD", False, output="without")
    assert not dehaze_some.called
    adapt("SFOD.GUARD", False)
    assert dehaze_some.called


def test_a_folded_detector_makes_up_for_lost_contrast(adapt, folded, clear, tmp_path):
    pale = tmp_path / "pale"
    for index, path in enumerate(sorted(clear.rglob("*.png"))):
        write(pale / f"{index}.png", np.array(Image.open(path)) // 2 + 58)
    frozen = ["MODEL.RESNETS.NORM", "FrozenBN", "SFOD.SURVEY_IMAGES", 12, "SOLVER.MAX_ITER", 0]
    assert "times less contrast" in selection(adapt(*frozen, weights=folded, images=pale))


@torch.no_grad()
def test_a_folded_detector_can_answer_pale_images_as_it_answers_restored_ones(folded):
    cfg = training_config(TINY, ["MODEL.RESNETS.NORM", "FrozenBN", "MODEL.DEVICE", "cpu"])
    model = load_model(cfg, read_weights(str(folded)))
    pale = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0)) * 64 + 180

    def moments(image):
        first, pixels = model.backbone.stem.conv1, RCNNPass(model, [image]).padded.tensor
        maps = first.norm(torch.conv2d(pixels, first.weight, None, first.stride, first.padding))
        return torch.stack(torch.std_mean(maps, (0, 2, 3)))

    wanted = moments(2 * (pale - pale.mean((1, 2), keepdim=True)) + model.pixel_mean)
    assert (moments(pale) - wanted).abs().max() > 0.1
    steady = Consistencies(FlipConsistency(1, 1), FlipConsistency(1, 1))
    found = _restorations(model, lambda name: steady, lambda: [RCNNPass(model, [pale])], 1, [2])
    assert [name for name, _, _ in found] == ["norms that make up for 2 times less contrast"]
    assert (moments(pale) - wanted).abs().max() < 0.01


@pytest.mark.parametrize(
    "name, values, message",
    [
        ("pseudo_labels_per_image", [4] * 10 + [0.9] * 20, "gone from 4 to 0.9"),
        ("loss_cls", [0.5] * 10 + [6] * 10, "gone from 0.5 to 6"),
        ("loss_cls", [3e5], "Check that INPUT.FORMAT"),
        ("pseudo_labels_per_image", [4] * 10 + [2] * 20, ""),
    ],
)
def test_alarms(name, values, message, caplog):
    alarms = Alarms()
    for step, value in enumerate(values):
        alarms.watch(step, {name: value})
    assert len(caplog.records) == bool(message) and message in caplog.text
