"""Stopping, resuming, failing and sharing a run."""

import os
import resource
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.solver import build_lr_scheduler
from support import ROOT, TINY, changed, results_of, run, tensors_of, trained_of, weights_of, write

import sfod
from sfod.engine import runtime
from sfod.methods.default.teacher import ConsensusTeacher
from sfod.solver.schedule import lr_multiplier

ACTIONS = {}  # call number -> what the loss below does then


@sfod.LOSSES.register()
def scripted(rows):
    ACTIONS["calls"] = ACTIONS.get("calls", 0) + 1
    return rows.logits.sum() * 0 + (
        ACTIONS.get(ACTIONS["calls"], ACTIONS.get("always", int))() or 0
    )


@pytest.fixture(autouse=True)
def no_actions():
    yield
    ACTIONS.clear()


SCRIPTED = ["SFOD.LOSSES.scripted", "{}", "SOLVER.MAX_ITER", 6, "SOLVER.CHECKPOINT_PERIOD", 2]
STATEFUL = ["SFOD.LOSSES", "{local_structure: {}, class_distribution: {}, information_entropy: {}}"]


def nan():
    return float("nan")


def crash():
    raise MemoryError


@pytest.mark.parametrize("method", ["default", "soap", "shot"])
def test_a_crashed_run_resumes_bit_for_bit(adapt, method, tmp_path):
    settings = ["--method", method, *SCRIPTED, *STATEFUL]
    whole = trained_of(adapt(*settings, output="whole"))
    ACTIONS.update({"calls": 0, 4: crash})
    with pytest.raises(MemoryError):
        adapt(*settings)
    names = ("resume.pth", "model_final.pth", "report.html")
    half_saved = [write(tmp_path / f"out/.{name}.7.partial", "") for name in names]
    assert not changed(whole, trained_of(adapt(*settings, "--resume")))
    assert not any(path.exists() for path in half_saved)
    assert ACTIONS["calls"] == 4 + 4  # from step 2, not from the start
    finished = adapt(*settings, "--resume")
    assert not changed(weights_of(tmp_path / "whole"), weights_of(finished))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(adapt, number):
    ACTIONS[3] = lambda: os.kill(os.getpid(), number)
    folder = adapt(*SCRIPTED, status=130)
    assert (
        torch.load(folder / "resume.pth")["step"] == 3 and not (folder / "model_final.pth").exists()
    )


def test_labelling_is_saved_and_continued(adapt, monkeypatch):
    detect, views, stops = ConsensusTeacher.detect, [], []

    def interrupted(teacher, model, batch, scale=1.0, mirror=False):
        if teacher.sample_labels:  # the validation sample is done
            views.append((mirror, [record["index"] for record in batch]))
            if mirror in stops:
                stops.remove(mirror)
                os.kill(os.getpid(), signal.SIGTERM)
        return detect(teacher, model, batch, scale, mirror)

    monkeypatch.setattr(ConsensusTeacher, "detect", interrupted)
    adapt = partial(adapt, "SFOD.METHOD.guarded.sample", 1)  # which leaves images to label
    whole, once = trained_of(adapt(output="whole")), views.copy()
    views.clear()
    stops.append(True)  # in the first batch
    adapt(status=130)
    assert len(views) < len(once)
    assert not changed(whole, trained_of(adapt("--resume"))) and views == once


def test_a_lengthened_run_labels_what_a_run_of_that_length_would(adapt):
    def labels(folder):
        stored = torch.load(folder / "resume.pth")["method"]["_extra_state"]["labels"]
        return {index: scores for index, (_, _, scores, _) in stored.items()}

    few = ["SFOD.METHOD.guarded.sample", 1, "SOLVER.BASE_LR", 0.01, "SFOD.EMA", 0.5]
    short = labels(adapt(*few, "SOLVER.MAX_ITER", 1))
    lengthened = labels(adapt(*few, "SOLVER.MAX_ITER", 8, "--resume"))
    direct = labels(adapt(*few, "SOLVER.MAX_ITER", 8, output="direct"))
    assert len(short) < len(direct) and direct.keys() <= lengthened.keys()
    torch.testing.assert_close({i: lengthened[i] for i in direct}, direct, atol=1e-4, rtol=0)


def test_a_resume_on_other_images_with_the_same_names_and_sizes_is_refused(adapt, tmp_path, capsys):
    random = np.random.default_rng(0)
    for index in range(4):
        write(tmp_path / f"in/{index}.bmp", random.integers(0, 255, (64, 96, 3), np.uint8))
    adapt(images=tmp_path / "in")
    write(tmp_path / "in/2.bmp", random.integers(0, 255, (64, 96, 3), np.uint8))
    adapt("--resume", images=tmp_path / "in", status=1)
    assert "target images was 4 files" in capsys.readouterr().err


def test_a_second_run_into_a_folder_in_use_is_refused(adapt, capsys):
    ACTIONS[2] = lambda: adapt(*SCRIPTED, "--resume", status=1) and 0
    folder = adapt(*SCRIPTED)
    assert "Another sfod command is writing" in capsys.readouterr().err
    assert (folder / "model_final.pth").exists() and not list(folder.glob(".*"))


def test_another_programs_lock_file_is_left_alone(adapt, tmp_path):
    theirs = write(tmp_path / "out/.lock", "theirs")
    assert adapt() == theirs.parent and theirs.read_text() == "theirs"


def test_a_full_disk_leaves_the_last_checkpoint(adapt, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    ACTIONS[3] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        folder = adapt(*SCRIPTED, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left" in line
    assert torch.load(folder / "resume.pth")["step"] == 2 and not list(folder.glob(".*"))


def test_a_step_that_is_not_finite_is_named_and_skipped(adapt, capsys):
    ACTIONS[2] = nan
    folder = adapt("--method", "tent", *SCRIPTED)
    out = capsys.readouterr().out
    assert "loss_scripted is not finite on" in out and "_foggy_beta_0.02.png" in out
    assert "Skipped 1 step" in out and all(x.isfinite().all() for x in weights_of(folder).values())


@sfod.VIEWS.register()
def scripted_view(image):
    ACTIONS["views"] = ACTIONS.get("views", 0) + 1
    return image * nan() if ACTIONS["views"] == 3 else image


def test_proposals_that_are_not_finite_only_skip_the_step(adapt, capsys):
    adapt("--method", "mean_teacher", "SFOD.VIEWS.scripted_view", "{}")
    assert "Skipping step 1: loss_pseudo_boxes" in capsys.readouterr().out


def test_a_streak_rolls_back_and_then_stops(adapt, capsys):
    ACTIONS.update(dict.fromkeys(range(3, 8), nan))
    adapt(*SCRIPTED, "SOLVER.MAX_ITER", 8)
    assert "Rolling back to step 2, at 0.5 times" in capsys.readouterr().out
    ACTIONS["always"] = nan
    assert not (adapt(*SCRIPTED, output="lost", status=1) / "model_final.pth").exists()
    assert "Lower SOLVER.BASE_LR" in capsys.readouterr().err


def test_nothing_is_overwritten_unasked(adapt, data, capsys):
    folder = adapt()
    model = (folder / "model_final.pth").read_bytes()
    attempts = {
        "already holds a run": ([], {}),
        "its own start": (["--resume"], {"weights": folder / "model_final.pth"}),
        "SEED was 0, and is now 5": (["--resume", "SEED", 5], {}),
        "target images was 8 files": (["--resume"], {"images": data / "pacs/photo"}),
    }
    for message, (arguments, options) in attempts.items():
        adapt(*arguments, **options, status=1)
        assert message in capsys.readouterr().err
    assert (folder / "model_final.pth").read_bytes() == model


@pytest.mark.parametrize("name", ["config.yaml", "results.json", "model_final.pth"])
def test_another_tools_files_are_left_alone(adapt, tmp_path, name):
    path = write(tmp_path / "out" / name, [1])
    assert list(adapt("--resume", status=1).iterdir()) == [path] and path.read_text() == "[1]"


def test_a_finished_run_can_be_lengthened(adapt):
    adapt("SOLVER.WARMUP_ITERS", 0, "--method", "tent")
    longer = ["SOLVER.WARMUP_ITERS", 0, "--method", "tent", "SOLVER.MAX_ITER", 5]
    assert not changed(
        weights_of(adapt(*longer, "--resume")), weights_of(adapt(*longer, output="b"))
    )


def test_a_lengthened_default_run_goes_on_at_its_new_pace(adapt, tmp_path, capsys):
    solver = {"BASE_LR": 0.001, "MAX_ITER": 3, "IMS_PER_BATCH": 2}
    recipe = write(tmp_path / "brief.yaml", {"SFOD": {"RECIPE": "default"}, "SOLVER": solver})
    adapt("--method", recipe)
    adapt("--method", recipe, "--resume", "SOLVER.BASE_LR", 0.0005, status=1)
    adapt("--method", recipe, "--resume", "SOLVER.MAX_ITER", 12)
    assert "change: SOLVER.BASE_LR was 0.001, and is now 0.0005" in capsys.readouterr().out


def test_schedules():
    solver = sfod.config.training_config(
        TINY,
        [
            "SOLVER",
            {
                "MAX_ITER": 100,
                "WARMUP_ITERS": 4,
                "STEPS": [50],
                "LR_SCHEDULER_NAME": "WarmupMultiStepLR",
            },
        ],
    ).SOLVER
    solver.WARMUP_FACTOR = 0.2
    factors = [lr_multiplier(solver, step) for step in (0, 2, 4, 49, 50)]
    assert factors == pytest.approx([0.2, 0.6, 1, 1, 0.1])
    solver.WARMUP_METHOD = "constant"
    assert [lr_multiplier(solver, step) for step in (0, 3, 4)] == [0.2, 0.2, 1]
    solver.LR_SCHEDULER_NAME = "WarmupCosineLR"
    assert lr_multiplier(solver, 50) == pytest.approx(0.5)
    solver.WARMUP_ITERS = 1000
    assert [lr_multiplier(solver, step) for step in (49, 50)] == pytest.approx([0.2, 0.5])


@pytest.mark.parametrize("name", ["WarmupMultiStepLR", "WarmupCosineLR"])
def test_the_schedule_is_detectron2s(name):
    solver = {"MAX_ITER": 20, "WARMUP_ITERS": 6, "STEPS": [9, 15], "LR_SCHEDULER_NAME": name}
    cfg = sfod.config.training_config(TINY, ["SOLVER", solver])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    stock = build_lr_scheduler(cfg, optimizer)
    for step in range(20):
        assert lr_multiplier(cfg.SOLVER, step) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        stock.step()


def test_a_run_may_end_before_its_milestones():
    solver = sfod.config.training_config(TINY, ["SOLVER.WARMUP_ITERS", 0]).SOLVER
    solver.LR_SCHEDULER_NAME, solver.STEPS = "WarmupMultiStepLR", (1, 2, 5)
    for length, expected in {0: 1, 1: 1, 2: 0.1, 3: 0.01}.items():
        solver.MAX_ITER = length
        assert lr_multiplier(solver, max(length - 1, 0)) == pytest.approx(expected)


# A step without randomness, whose loss is a plain mean over equally many rows an image.
PLAIN = [
    "--method",
    "rpl",
    "SFOD.NORM.BATCH_STATISTICS",
    False,
    "SFOD.NORM.BLEND",
    0,
    "SFOD.ROIS",
    4,
]
PLAIN += [
    "SFOD.LOSSES.generalized_cross_entropy.background",
    True,
    "SFOD.OPTIMIZER",
    "sgd",
    "SOLVER.BASE_LR",
    0.01,
]


def assert_close(first, second, start):
    moved = max((first[key] - start[key]).abs().max() for key in first)
    assert max((first[key] - second[key]).abs().max() for key in first) < 0.01 * moved


def test_accumulation_equals_one_batch(adapt, source):
    parts = weights_of(adapt(*PLAIN, "SFOD.ACCUMULATE", 2, output="parts"))
    assert_close(weights_of(adapt(*PLAIN)), parts, weights_of(source))


def test_two_processes_equal_one_and_score_each_image_once(adapt, source):
    scored = [*PLAIN, "--dataset", "bdd100k_daytime_val", "MODEL.DEVICE", "cpu"]
    scored += ["SFOD.PRECISION", "float32"]
    one, two = adapt(*scored), adapt(*scored, "--num-gpus", 2, output="two")
    assert_close(weights_of(one), weights_of(two), weights_of(source))
    assert len({results_of(f)["bdd100k_daytime_val"]["source"]["AP"] for f in (one, two)}) == 1


def test_every_method_keeps_two_processes_identical(source, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        ROOT / "tests/two_processes.py",
    ]
    done = subprocess.run(
        [sys.executable, *command, source, tmp_path], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-3000:]
    checked = {line.split()[0] for line in done.stdout.splitlines() if line.endswith("identical")}
    others = {"every_loss", "idle_stem", "teacher", "haze", "MeanTeacherRCNN", "DAFasterRCNN"}
    assert checked == {*sfod.config.recipe_names(), *others} - {"foundation"}


@pytest.mark.parametrize(("gigabytes", "calls"), [(3, []), (5, [mock.call(-3, 2**24)])])
def test_only_a_large_process_stops_keeping_freed_memory(gigabytes, calls, monkeypatch):
    monkeypatch.setattr(runtime, "_HAS_GLIBC", True)
    monkeypatch.setattr("resource.getrusage", lambda _: mock.Mock(ru_maxrss=gigabytes * 2**20))
    with mock.patch("ctypes.CDLL") as library:
        runtime.limit_kept_memory()
    assert library.return_value.mallopt.call_args_list == calls


def test_training_checks_its_memory_after_each_step(adapt):
    with mock.patch("sfod.engine.trainer.limit_kept_memory") as limit:
        adapt("--method", "tent", "SOLVER.MAX_ITER", 2)
    assert limit.call_count == 2


def test_online_tent_predicts_before_it_steps_and_resets(source, fog):
    online = sfod.Online.from_file(TINY, source, overrides=["SOLVER.BASE_LR", 0.01])
    batch = [
        {"image": sfod.data.images.read_image(p)[:, ::3, ::3]}
        for p in sorted(fog.rglob("*.png"))[:2]
    ]

    def scores():
        return online(batch)[0]["instances"].scores.tolist()

    first, second = scores(), scores()
    online.reset()
    assert first and first != second and [scores(), scores()] == [first, second]
    online.reset(), setattr(online, "reset_every", 1)
    assert scores() == scores() == first


def test_online_scoring(source, tmp_path, capsys):
    options = [
        "--config-file",
        TINY,
        "--weights",
        source,
        "--dataset",
        "cityscapes_val",
        "--output",
        tmp_path,
    ]
    run("evaluate", *options, "--online", "tent")
    assert results_of(tmp_path)["cityscapes_val"]["selection"] == "adapting online by tent"
    run("evaluate", *options, "--online", "shot", status=1)
    assert "needs all its images beforehand" in capsys.readouterr().err


def test_gradients_are_clipped_as_a_whole(adapt, source, data):
    clear = data / "cityscapes/leftImg8bit/train"  # in fog, the gradient can be under the limit
    clip = ["SOLVER.CLIP_GRADIENTS", {"ENABLED": True, "CLIP_TYPE": "norm", "CLIP_VALUE": 1e-3}]
    after = weights_of(
        adapt(*PLAIN, *clip, "SOLVER.BASE_LR", 10, "SOLVER.MAX_ITER", 1, images=clear)
    )
    steps = [(after[key] - value).flatten() for key, value in weights_of(source).items()]
    assert torch.cat(steps).norm().item() == pytest.approx(10 * 1e-3, rel=0.01)


def test_the_teacher_moves_once_a_period(adapt, source):
    rarely = ["--method", "mean_teacher", "SFOD.NORM.BLEND", 0, "SFOD.EMA_PERIOD", 4]
    assert not changed(weights_of(source), weights_of(adapt(*rarely)))
    assert changed(weights_of(source), weights_of(adapt(*rarely, "SOLVER.MAX_ITER", 4, "--resume")))


def test_the_result_is_interpolated_with_the_starting_weights(adapt, source):
    """Without the EMA teacher's vote, the student takes the same steps in both runs."""
    settings = ["SFOD.METHOD.consensus.sample", 1, "SFOD.TEACHERS.ema", "null", "SFOD.EMA", 0.5]
    settings += ["SFOD.NORM.BLEND", 0, "SOLVER.BASE_LR", 0.01, "SOLVER.MAX_ITER", 2]
    plain = weights_of(adapt(*settings, output="plain"))
    mixed = weights_of(adapt(*settings, "SFOD.START_FRACTION", 0.75))
    start = weights_of(source)
    assert changed(start, plain)
    for key in changed(start, plain):
        assert torch.allclose(mixed[key], 0.75 * start[key] + 0.25 * plain[key], atol=1e-6), key


def test_a_result_names_its_model_and_an_untrained_start_is_not_scored(adapt, source, tmp_path):
    assert torch.load(adapt() / "model_final.pth")["started_from"] == str(source)
    scored = ["DATASETS.TEST", "cityscapes_val", "OUTPUT_DIR", tmp_path / "new"]
    run("train", "--config-file", TINY, *scored)
    result = results_of(tmp_path / "new")["cityscapes_val"]
    assert "source" not in result and result["model"] == str(tmp_path / "new/model_final.pth")
    assert (result["protocol"]["images"], result["protocol"]["images_without_objects"]) == (4, 0)


def test_an_alarm_reaches_the_terminal(adapt, capsys):
    ACTIONS[1] = lambda: 3e5
    adapt(*SCRIPTED)
    assert "loss_scripted starts at 3e+05" in capsys.readouterr().out


def test_online_ttt_steps_before_it_predicts(source, data, tmp_path):
    prepare = ["SFOD.RECIPE", "ttt_source", "MODEL.WEIGHTS", source, "OUTPUT_DIR", tmp_path]
    run("train", "--config-file", TINY, *prepare, "SFOD.SURVEY_IMAGES", 2)
    online = sfod.Online.from_file(TINY, tmp_path / "model_final.pth", "ttt", reset_every=1)
    file = min((data / "cityscapes/leftImg8bit/train").rglob("*.png"))
    batch = [{"image": sfod.data.images.read_image(file)[:, ::3, ::3]}]
    with torch.no_grad():
        before = online.model.eval()(batch)
    first, second = (tensors_of(online(batch)[0]) for _ in range(2))
    assert not changed(first, second) and "scores" in changed(tensors_of(before[0]), first)


@pytest.mark.parametrize("key", ["SOLVER.BASE_LR", "SFOD.EMA"])
def test_a_longer_resume_takes_no_rate_or_ema_by_hand(key, adapt, capsys):
    adapt("SOLVER.MAX_ITER", 1)
    adapt("SOLVER.MAX_ITER", 2, key, 0.5, "--resume", status=1)
    assert f"{key} was" in capsys.readouterr().err
