"""The guard, and targets that invite harm. tools/hard_targets.py runs such targets at full size."""

from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from footage import Generated, Shot, with_sensor_noise, write_coco
from support import TINY, changed, detections, results_of, run, tasks_of, trained_of, weights_of

import sfod
from sfod.config import adaptation_config, recipe_names
from sfod.data.duplicates import Gallery, thumbnail
from sfod.engine.updater import Updater
from sfod.methods import Consensus, Domains, build_method
from sfod.methods.candidates import SOURCE, Candidates
from sfod.methods.consensus_score import Score, consensus_score, score_with_vote
from sfod.methods.default.agreement import FlipConsistency
from sfod.methods.default.statistics import shows_shift
from sfod.methods.default.teacher import is_narrower
from sfod.methods.guard import Guard
from sfod.modeling.fusion import unpack

FOOTAGE = Generated()


def foggy(shot):
    return Shot(shot.pixels // 4 + 150, shot.objects)


def noisy_fog(split, count):
    """A shift that norm statistics undo only in part."""
    random = np.random.default_rng(0)
    for shot in map(foggy, islice(FOOTAGE.ordinary(split), count)):
        pixels = shot.pixels + random.normal(0, 14, shot.pixels.shape)
        yield Shot(pixels.clip(0, 255).astype(np.uint8), shot.objects)


def twins(count, random):
    for shot in islice(FOOTAGE.ordinary("train"), count):
        yield from (with_sensor_noise(shot, random) for _ in range(2))


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """Writes a labelled target on first use, and returns its folder."""
    root, random = tmp_path_factory.mktemp("targets"), np.random.default_rng(0)
    shots = {
        "clear": islice(FOOTAGE.ordinary("train"), 60),
        "fog": map(foggy, islice(FOOTAGE.ordinary("train"), 60)),
        "noisy": noisy_fog("train", 60),
        "noisy_val": noisy_fog("val", 150),
        "fixed": islice(FOOTAGE.fixed_cameras("train", 21), 170),
        "empty": islice(FOOTAGE.empty("train"), 30),
        "twins": twins(40, random),
        "more_twins": twins(70, random),
    }

    def folder(name):
        if not (root / name).exists():
            write_coco(root / name, shots[name])
        return root / name

    return folder


@pytest.fixture
def guarded(sound, targets, tmp_path):
    """Adapts the sound detector, and returns the output folder and why its model was chosen."""

    def call(target, *arguments, output="out"):
        model = ["--config-file", TINY, "--weights", sound, "--output", tmp_path / output]
        run("adapt", *model, "--images", targets(target) / "images", *arguments)
        return tmp_path / output, torch.load(tmp_path / output / "model_final.pth")["selection"]

    return call


def test_the_required_score():
    def required(source, highest, collapses=0, may_correct_teacher=True):
        candidates = Candidates({SOURCE: source, 0: highest}, collapses=collapses)
        return candidates.required_score(may_correct_teacher)

    assert [required(0, x) for x in (60, 96, 100)] == [54, 93, 99]
    assert required(0, 60, collapses=1) == 59
    assert [required(x, x) for x in (60, 80, 95)] == [59, 80, 96.5]
    assert [required(x, x, may_correct_teacher=False) for x in (60, 80, 95)] == [61, 81, 96.5]


@pytest.mark.parametrize(
    ("source", "chosen", "shifted"),
    [
        ((96, 100), (96, 100), False),
        ((96, 100), (100, 104), False),  # net 92 becomes 96
        ((96, 100), (110, 116), True),  # and here 104
        ((90, 100), (90, 100), True),
        ((0, 0), (0, 0), True),  # a blinded detector
    ],
)
def test_signs_of_a_shift(source, chosen, shifted):
    assert shows_shift(FlipConsistency(*source), FlipConsistency(*chosen)) == shifted


@pytest.mark.parametrize(
    ("by_class", "score", "shipped"),
    [
        ({2: 90}, 60.9, SOURCE),
        ({2: 90}, 61, 1),
        ({0: 50, 2: 90}, 59, 1),
        ({}, 59, 1),
        ({}, 58.9, SOURCE),
    ],
)
def test_stray_labels_of_absent_classes_earn_no_tolerance(by_class, score, shipped):
    candidates = Candidates({SOURCE: 60}, by_class)
    candidates.consider(1, score, by_class, torch.nn.Linear(1, 1))
    assert candidates.best_step == shipped


def test_the_latest_candidate_that_is_good_enough_is_kept():
    candidates, network = Candidates({SOURCE: 40}), torch.nn.Linear(1, 1)
    collapsed = [candidates.consider(*x, {}, network) for x in enumerate([50, 52, 47, 46.5, 38])]
    assert candidates.best_step == 2 and collapsed == [False] * 4 + [True]
    worse = Candidates({SOURCE: 60})
    assert not worse.consider(0, 57, {}, network) and worse.best_step == SOURCE


@pytest.mark.parametrize(("score", "kept"), [(59, 2), (58.9, 1)])
def test_a_collapse_narrows_the_tolerance_of_an_earlier_candidate(score, kept):
    candidates, network = Candidates({SOURCE: 40}), torch.nn.Linear(1, 1)
    for step, one in enumerate([50, 60, score, 10]):
        torch.nn.init.constant_(network.bias, step)
        candidates.consider(step, one, {}, network)
    assert candidates.best_step == 2
    candidates.record_collapse()
    assert candidates.best_step == candidates.best["bias"].item() == kept


def test_a_candidate_must_keep_each_class_and_an_untrained_one_the_score():
    candidates, network = Candidates({SOURCE: 40}, {0: 60, 2: 20}), torch.nn.Linear(1, 1)
    candidates.consider(0, 39.9, {0: 60, 2: 20}, network, may_correct_teacher=False)
    candidates.consider(1, 50, {0: 90, 2: 14.9}, network)
    assert candidates.best_step == SOURCE
    candidates.consider(2, 50, {0: 90, 2: 15}, network)
    assert candidates.best_step == 2


@pytest.mark.parametrize(("worth", "required"), [(10, 6), (20, 11), (25, 12), (1000, 12)])
def test_losing_less_than_one_object_loses_no_class(worth, required):
    for ap50, shipped in [(required - 0.1, SOURCE), (required, 1)]:
        candidates = Candidates({SOURCE: 40}, {0: 16}, {0: worth})
        candidates.consider(1, 50, {0: ap50}, torch.nn.Linear(1, 1))
        assert candidates.best_step == shipped


@pytest.mark.parametrize(
    ("shifted", "scores", "shipped"),
    [(True, [60, 65, 64.9], 3), (True, [61, 60.9, 59], 3), (False, [61, 60.9, 59], 1)],
)
def test_which_candidates_get_a_tolerance(shifted, scores, shipped):
    guard = Guard(None, mock.Mock(exported=torch.nn.Linear(1, 1)), mock.Mock())
    guard.candidates, guard.shifted = Candidates({SOURCE: 60}), shifted
    for step, score in enumerate(scores, start=1):
        with mock.patch.object(guard, "_score", return_value=Score(score, {}, {})):
            guard._consider(step)
    assert guard.candidates.best_step == shipped


@pytest.mark.parametrize(
    ("shown", "num_classes", "narrower"), [(4, 20, True), (5, 20, False), (1, 19, False)]
)
def test_a_target_with_few_of_many_classes_is_shifted(shown, num_classes, narrower):
    labels = [detections([0, 0, 9, 9, 0.5, k], [0, 0, 9, 9, 0.4, 10 + k]) for k in range(shown)]
    assert is_narrower(labels, num_classes) == narrower


def test_a_vote_lets_a_model_correct_its_teachers():
    # The teachers are as sure of the wrong box as of the right one. Only the source model errs too.
    right, wrong = [0, 0, 10, 10], [20, 0, 30, 10]
    labels = {0: detections([*right, 1, 0], [*wrong, 1, 0])}
    source, found = {0: detections([*wrong, 1, 0])}, {0: detections([*right, 1, 0])}
    weights = {0: 10.0}
    assert consensus_score(found, labels, weights).mean == pytest.approx(50)
    # With the vote the boxes are worth 1 and 0.64, and AP is the found box's worth² / 1.64.
    expected = 50 + 100 * (1 - 0.64**2) / 1.64
    score = score_with_vote(found, source, labels, weights)
    assert [score.mean, score.by_class[0]] == pytest.approx([expected] * 2)
    assert score_with_vote(source, source, labels, weights).mean == pytest.approx(50)

    for shifted, wanted in [(True, expected), (False, 50)]:
        guard = Guard(None, mock.Mock(exported=torch.nn.Linear(1, 1)), mock.Mock())
        guard.candidates, guard.shifted, guard.labels = Candidates({SOURCE: 50}), shifted, labels
        guard.sample.images, guard._source_detections = weights, source
        with mock.patch.object(guard, "_detect", return_value=found):
            guard._consider(1)
        assert guard.candidates.scores[1] == pytest.approx(wanted)


@pytest.mark.parametrize(("score", "shipped"), [(60.9, SOURCE), (61, 0)])
def test_new_statistics_alone_must_lead_the_source_model(score, shipped):
    method = mock.Mock(spec=Consensus, cfg=mock.Mock(), domains=mock.Mock())
    guard = Guard(None, mock.Mock(exported=torch.nn.Linear(1, 1)), method)
    guard.candidates, guard.shifted = Candidates({SOURCE: 60}), True
    with mock.patch.object(guard, "_score", return_value=Score(score, {}, {})):
        guard._consider(0)
    assert guard.candidates.best_step == shipped


def test_near_duplicates_allow_for_noise_and_shake_but_not_for_a_new_object():
    def cells(pixels):
        return thumbnail(torch.from_numpy(pixels.copy()).permute(2, 0, 1))

    shots, random = list(islice(FOOTAGE.fixed_cameras("train", 10), 16)), np.random.default_rng(0)
    gallery = Gallery()
    gallery.add(cells(shots[5].pixels))  # the first camera, without objects
    assert cells(with_sensor_noise(shots[15], random).pixels) in gallery
    assert cells(np.pad(shots[15].pixels, [(2, 0), (3, 0), (0, 0)], "edge")[:-2, :-3]) in gallery
    assert not any(cells(shots[index].pixels) in gallery for index in (0, 10, 6))


def test_every_source_free_detection_recipe_is_guarded():
    source_free = set()
    for recipe in (name for name in recipe_names() if "detection" in tasks_of(name)):
        cfg, _ = adaptation_config(TINY, recipe)
        if not cfg.SFOD.DATA:
            assert cfg.SFOD.GUARD and build_method(cfg, Domains(None, None)).wants_guard()
            source_free.add(recipe)
    assert {"default", "adabn", "mean_teacher", "soap", "tent"} <= source_free


SHORT = ["SOLVER.MAX_ITER", 8]


@pytest.mark.parametrize(
    "arguments",
    [
        SHORT,
        [*SHORT, "SOLVER.BASE_LR", 0.05, "SFOD.NORM.BLEND", 0],
        [*SHORT, "--method", "mean_teacher"],
        ["--method", "adabn"],
        ["--method", "target_norm"],
    ],
    ids=["default", "high_rate", "mean_teacher", "adabn", "target_norm"],
)
def test_fixed_cameras_that_mostly_see_nothing_keep_the_source_model(guarded, sound, arguments):
    folder, selection = guarded("fixed", *arguments)
    assert selection.startswith("the source model, unchanged")
    assert not changed(weights_of(sound), weights_of(folder))
    assert not torch.load(folder / "model_final.pth")["layers"]


def test_without_the_guard_those_cameras_lose(guarded, targets):
    scored = ["--dataset", targets("fixed"), "--method", "adabn", "SFOD.GUARD", False]
    (result,) = results_of(guarded("fixed", *scored)[0]).values()
    assert result["AP50"] < result["source"]["AP50"] - 2


@pytest.mark.parametrize(("target", "shifted"), [("clear", False), ("fog", True)])
def test_the_guard_sees_a_shift_in_fog_and_remembers_it(guarded, target, shifted, monkeypatch):
    # This small detector has a flip ratio of only 0.8 to 0.9 on its own domain.
    monkeypatch.setattr("sfod.methods.default.statistics._SOUND_RATIO", 0.75)
    for resume in ([], ["--resume"]):
        folder, _ = guarded(target, "SOLVER.MAX_ITER", 0, *resume)
        assert torch.load(folder / "resume.pth")["guard"]["shifted"] == shifted


def test_the_guard_takes_a_narrow_target_for_a_shift(guarded, monkeypatch):
    monkeypatch.setattr("sfod.methods.default.statistics._SOUND_RATIO", 0.75)
    monkeypatch.setattr(  # as if the detector had 20 times its 4 classes
        "sfod.methods.default.teacher.is_narrower",
        lambda labels, num_classes: is_narrower(labels, 20 * num_classes),
    )
    folder, _ = guarded("clear", "SOLVER.MAX_ITER", 0)
    assert torch.load(folder / "resume.pth")["guard"]["shifted"]


def test_images_without_objects_change_nothing(guarded, sound, capsys):
    folder, selection = guarded("empty", *SHORT)
    assert not changed(weights_of(sound), weights_of(folder))
    assert (
        "too few objects" in selection
        and "The source model will be kept" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("settings", "steps"),
    [([], 0), (SHORT, 8), (["SFOD.KEEP_PERIOD", 4], 100)],
)
def test_steps_that_cannot_ship_are_taken_only_on_request(guarded, settings, steps):
    with mock.patch.object(Updater, "__call__", return_value=({}, [])):
        folder, _ = guarded("empty", *settings)
    state = torch.load(folder / "resume.pth")
    assert state["step"] == steps
    assert bool(unpack(state["method"]["_extra_state"]["labels"])) == bool(steps)


@pytest.mark.parametrize("method", ["default", "mean_teacher", "soap"])
def test_a_collapsed_run_rolls_back_and_does_no_harm(guarded, targets, method, capsys):
    ruin = ["SOLVER.BASE_LR", 0.3, "SFOD.OPTIMIZER", "adamw", "SFOD.EMA", 0.1]
    folder, _ = guarded("clear", "--method", method, "--dataset", targets("twins"), *SHORT, *ruin)
    assert "Training collapsed by step 2" in capsys.readouterr().out
    (result,) = results_of(folder).values()
    assert result["AP50"] > result["source"]["AP50"] - 0.5
    assert "the source model" in (folder / "report.html").read_text()


def test_training_goes_on_from_sound_weights_after_a_collapse(guarded, sound, monkeypatch):
    after_step, differences = Guard.after_step, []

    def recording(guard, step):
        collapsed = after_step(guard, step)
        if collapsed:
            for network in (guard.model.student, guard.model.teacher):
                differences.append(changed(network.state_dict(), weights_of(sound)))
        return collapsed

    monkeypatch.setattr(Guard, "after_step", recording)
    guarded("clear", "SFOD.NORM.BLEND", 0, "SOLVER.BASE_LR", 0.3, "SFOD.EMA", 0.1, *SHORT)
    assert differences[:2] == [set(), set()]


@pytest.mark.parametrize("method", ["default", "mean_teacher"])
def test_neither_held_out_images_nor_their_near_duplicates_train(guarded, method):
    seen = set()

    @sfod.LOSSES.register()
    class Spy(sfod.modeling.Term):
        def forward(self, step):
            seen.update(int(record["file_name"][-8:-4]) for record in step.unlabeled)
            return {}

    try:
        folder, _ = guarded(
            "twins", "--method", method, "SFOD.LOSSES.Spy", {}, "SOLVER.MAX_ITER", 20
        )
    finally:
        del sfod.LOSSES["Spy"]
    held_out = torch.load(folder / "resume.pth")["guard"]["sample"]["held_out"]
    scenes = {index // 2 for index in held_out}
    assert len(scenes) == len(held_out) >= 7  # a fifth of each of two strata, rounded down
    assert {index // 2 for index in seen} == set(range(40)) - scenes


def test_labelled_images_train_and_are_not_held_out(guarded, targets, monkeypatch):
    folder, shown = targets("clear"), {}
    monkeypatch.setattr(
        Consensus,
        "after_step",
        lambda method, *_: shown.update(draws=method.loaders()[-1].draws),
    )
    output, _ = guarded("clear", "--labels", f"{folder}/labels.json[:30%]", *SHORT)
    true = [draw for draw in shown["draws"] if draw.true_labels]
    assert len(true) == len(shown["draws"]) / 2 and all(
        (x.detections.scores == 1).all() for x in true
    )
    files = sorted(map(str, (folder / "images").iterdir()))
    held_out = torch.load(output / "resume.pth")["guard"]["sample"]["held_out"]
    assert len(held_out) > 6 and not {files[i] for i in held_out} & {draw.file for draw in true}


def test_a_guarded_run_resumes_to_the_same_choice(guarded, monkeypatch):
    settings = [*SHORT, "SOLVER.CHECKPOINT_PERIOD", 4]
    whole, selection = guarded("fog", *settings, output="whole")
    assert selection.startswith("the EMA teacher after step 8 of 8, from norm statistics")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sfod.Method, "before_step", lambda self, model, step: 1 / (step - 5))
        guarded("fog", *settings)
    parts, _ = guarded("fog", *settings, "--resume")
    assert not changed(weights_of(whole), weights_of(parts))
    assert not changed(trained_of(parts), weights_of(parts))


def test_training_raises_ap_beyond_the_statistics_step(guarded, targets):
    scored = ["--dataset", targets("noisy_val")]
    (start,) = results_of(guarded("noisy", *scored, "SOLVER.MAX_ITER", 0)[0]).values()
    (trained,) = results_of(guarded("noisy", *scored, "--resume")[0]).values()
    assert trained["AP50"] > start["AP50"] + 1 > start["source"]["AP50"] + 10


def test_a_trained_model_is_fine_tuned_gently(sound, targets, tmp_path):
    data = {"DATASETS.TRAIN": [str(targets("clear"))], "SOLVER.MAX_ITER": 10}
    images = targets("clear") / "images"
    results = sfod.adapt(
        TINY, sound, images, tmp_path, "source", dataset=targets("twins"), overrides=data
    )
    (result,) = results.values()
    assert changed(weights_of(sound), weights_of(tmp_path))
    assert result["AP50"] > result["source"]["AP50"] - 1


def test_two_processes_hold_out_the_same_images_and_score_alike(guarded):
    settings = ["SOLVER.MAX_ITER", 2, "MODEL.DEVICE", "cpu", "SFOD.PRECISION", "float32"]
    one, two = (
        torch.load(
            guarded("more_twins", *settings, "--num-gpus", count, output=count)[0] / "resume.pth"
        )
        for count in "12"
    )
    assert one["guard"]["sample"] == two["guard"]["sample"]
    assert one["guard"]["trainable"] == two["guard"]["trainable"]
    first, second = (state["guard"]["candidates"]["scores"] for state in (one, two))
    assert all(first[step] == pytest.approx(second[step], abs=2) for step in (SOURCE, 1))
