"""A setting that is given for a run is obeyed or refused."""

import json

import pytest
from support import (
    ROOT,
    TINY,
    changed,
    results_of,
    run,
    trained_of,
    write,
)

import sfod
from sfod import SfodError
from sfod.config import adaptation_config, training_config
from sfod.config.yaml_files import read_yaml
from sfod.modeling import Learner
from sfod.modeling.build import build_plain
from sfod.modeling.scope import apply_scope
from sfod.solver.optimizers import build_optimizers


def model_file(folder, text):
    return write(folder / "detector.yaml", f"_BASE_: {TINY}\n{text}")


@pytest.mark.parametrize(
    "key, value",
    [
        ("TEST.AUG.ENABLED", True),
        ("TEST.AUG", "{ENABLED: true}"),
        ("TEST.PRECISE_BN.ENABLED", True),
        ("TEST.EXPECTED_RESULTS", "[[bbox, AP, 1, 1]]"),
        ("SOLVER.AMP.ENABLED", True),
        ("SOLVER.REFERENCE_WORLD_SIZE", 8),
        ("DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"),
        ("INPUT.CROP.ENABLED", True),
        ("MODEL.LOAD_PROPOSALS", True),
        ("VIS_PERIOD", 10),
    ],
)
def test_an_unsupported_key_is_refused_for_a_run_but_passes_in_a_models_file(key, value, tmp_path):
    layer = sfod.config.merge.parse_pairs([key, value])[0]
    given = write(tmp_path / "given.yaml", {"_BASE_": str(TINY)} | layer)
    recipe = write(tmp_path / "recipe.yaml", layer)
    attempts = [
        lambda: adaptation_config(TINY, "default", [key, value]),
        lambda: adaptation_config(TINY, str(recipe)),
        lambda: training_config(given),
    ]
    for attempt in attempts:
        with pytest.raises(SfodError, match=f"does not support {key}"):
            attempt()
    assert adaptation_config(given, "default")[0].SOLVER.MAX_ITER == 600


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["DATALOADER.FILTER_EMPTY_ANNOTATIONS", True], "does not support"),
        (["SOLVER.MOMENTUM", 0.5], "SFOD.OPTIMIZER is adamw"),
        (["SOLVER.STEPS", "[2]"], "is WarmupCosineLR"),
        (["--method", "tent", "SFOD.LABELER.threshold.score", 0.5], "losses uses it"),
        (["--method", "adabn", "SOLVER.BASE_LR", 0.1], "trains nothing"),
        (["TEST.EVAL_PERIOD", 1], "no labelled data set"),
        (["OUTPUT_DIR", "elsewhere"], "OUTPUT_DIR is given twice"),
        (["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7], "`sfod predict` only"),
        (["SFOD.VIEWS.nosie", "null"], "Did you mean noise"),
        (["SFOD.DATASETS.cityscape_val.root", "x"], "Did you mean cityscapes_val"),
        (["SFOD.FROZEN", "res4"], "stages are: stem, res2, res3"),
        (["--dist-url", "tcp://localhost:1"], "without --num-machines"),
    ],
)
def test_a_setting_without_effect_is_refused(adapt, arguments, message, capsys):
    assert not adapt(*arguments, status=1).exists()
    assert message in capsys.readouterr().err


def test_commands_that_train_nothing_refuse_training_keys(source, fog, tmp_path, capsys):
    model = ["--config-file", TINY, "--weights", source, "--output", tmp_path]
    run("predict", *model, "--images", fog, "SOLVER.BASE_LR", 1, status=1)
    run("evaluate", *model, "--dataset", "cityscapes_val", "SFOD.PRECISION", "bfloat16", status=1)
    run("evaluate", *model, "--dataset", "cityscapes_val", "--reset-every", 2, status=1)
    run("evaluate", *model[4:], "--dataset", "x", "--predictions", "p.json", "SEED", 1, status=1)
    assert capsys.readouterr().err.count("would have no effect") == 4
    with pytest.raises(SystemExit):
        run("predict", *model, "--images", fog, "--output", "other")
    assert "--output is given twice" in capsys.readouterr().err


def test_bias_settings_reach_the_optimiser():
    solver = {"BASE_LR": 0.1, "BIAS_LR_FACTOR": 2, "WEIGHT_DECAY": 0.3, "WEIGHT_DECAY_BIAS": 0.4}
    cfg = training_config(TINY, ["SOLVER", solver, "MODEL.DEVICE", "cpu"])
    model = Learner(cfg, build_plain(cfg))
    (optimizer,) = build_optimizers(cfg, model)
    found = {p: (x["lr"], x["weight_decay"]) for x in optimizer.param_groups for p in x["params"]}
    linear, norm = model.student.roi_heads.box_head.fc1, model.student.backbone.stem.conv1.norm
    assert [found[p] for p in (linear.weight, linear.bias, norm.weight)] == [
        (0.1, 0.3),
        (0.2, 0.4),
        (0.1, 0),
    ]


def test_a_frozen_stem_is_frozen_in_a_timm_resnet():
    model = build_plain(training_config(ROOT / "configs/source_pacs.yaml"))
    apply_scope(model, "all", ["stem"])
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {"backbone.conv1.weight", "backbone.bn1.weight", "backbone.bn1.bias"}


def test_a_display_threshold_changes_no_score_and_no_weight(adapt, sound, data, tmp_path):
    config = model_file(tmp_path, "MODEL: {ROI_HEADS: {SCORE_THRESH_TEST: 0.7}}")
    images, scored = data / "cityscapes/leftImg8bit", ["--dataset", "cityscapes_val"]
    plain = adapt(*scored, weights=sound, images=images)
    strict = adapt(*scored, weights=sound, images=images, config=config, output="strict")
    assert not changed(trained_of(plain), trained_of(strict))
    assert results_of(plain)["cityscapes_val"]["AP"] == results_of(strict)["cityscapes_val"]["AP"]
    assert training_config(config).MODEL.ROI_HEADS.SCORE_THRESH_TEST == 0.05

    drawn = sfod.predict(config, sound, images / "val", tmp_path / "drawn", draw=False)
    assert min(box["score"] for box in json.loads(drawn.read_text())["annotations"]) > 0.7
    image = sfod.data.images.read_image(min(images.rglob("*.png")))[:, ::3, ::3]
    (output,) = sfod.Online.from_file(config, sound)([{"image": image}])
    assert output["instances"].scores.min() > 0.7


def test_periodic_scores_are_logged_and_steer_nothing(adapt):
    settings = ["--dataset", "cityscapes_val", "SOLVER.MAX_ITER", 5]
    folder = adapt(*settings, "TEST.EVAL_PERIOD", 2)
    lines = map(json.loads, (folder / "metrics.json").read_text().splitlines())
    assert [x["iteration"] + 1 for x in lines if "cityscapes_val/AP50" in x] == [2, 4, 5]
    assert not changed(trained_of(folder), trained_of(adapt(*settings, output="unscored")))


@pytest.mark.parametrize(
    "text, meant",
    [
        ("INPUT: {MIN_SIZE_TSET: 9}", "INPUT.MIN_SIZE_TEST"),
        ("INPTU: {FORMAT: RGB}", "INPUT"),
        ("MODEL: {ROI_HEADS: {num_classes: 4}}", "MODEL.ROI_HEADS.NUM_CLASSES"),
        ("TEST: {DETECTIONS_PER_IMGE: 9}", "TEST.DETECTIONS_PER_IMAGE"),
    ],
)
def test_a_near_miss_in_the_models_file_is_an_error(text, meant, tmp_path):
    with pytest.raises(SfodError, match=f"Did you mean {meant}\\?"):
        adaptation_config(model_file(tmp_path, text), "default")


def test_other_foreign_keys_are_named_in_the_terminal_and_the_log(adapt, tmp_path, capsys):
    text = "MODEL: {RPN: {UNSUP_LOSS_WEIGHT: 1}}\nSOLVER: {FACTOR_LIST: [1]}\nSEMISUPNET: {A: 1}"
    folder = adapt(config=model_file(tmp_path, text))
    for messages in (capsys.readouterr().out, (folder / "log.txt").read_text()):
        assert "does not have: MODEL.RPN.UNSUP_LOSS_WEIGHT." in messages


def test_several_bases_load_in_order(tmp_path):
    write(tmp_path / "a.yaml", "SEED: 1\nOUTPUT_DIR: a"), write(tmp_path / "b.yaml", "SEED: 2")
    cfg = training_config(write(tmp_path / "c.yaml", "_BASE_: [a.yaml, b.yaml]"))
    assert (cfg.SEED, cfg.OUTPUT_DIR) == (2, "a")


def test_an_overridden_meta_architecture_is_not_checked(tmp_path):
    path = model_file(tmp_path, "MODEL: {META_ARCHITECTURE: MyTeacherRCNN}")
    cfg, _ = adaptation_config(path, "default", ["MODEL.META_ARCHITECTURE", "GeneralizedRCNN"])
    assert cfg.SFOD.DETECTOR == "GeneralizedRCNN"


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.yaml", "model:\n  _target_: detectron2.modeling.GeneralizedRCNN"),
        ("a.yaml", "model: {_target_: !!python/name:torch.nn.Linear ''}"),
        ("a.py", "model = 1"),
    ],
)
def test_a_lazy_config_is_named_as_that(name, text, tmp_path):
    with pytest.raises(SfodError, match="is a LazyConfig"):
        adaptation_config(write(tmp_path / name, text), "default")


@pytest.mark.parametrize("item", ["[{0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}]}}"])
def test_aliases_that_explode_are_refused(item, tmp_path):
    lines = ["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {item.format(f'*a{n}')}" for n in range(40))]
    assert len(read_yaml(write(tmp_path / "small.yaml", "\n".join(lines[:4])))) == 4
    for text in ("\n".join(lines), "a: &a [*a]"):
        with pytest.raises(SfodError, match="aliases expand"):
            read_yaml(write(tmp_path / "data.yaml", text))


def test_bases_that_explode_are_refused(tmp_path):
    write(tmp_path / "0.yaml", "SEED: 1")
    for n in range(40):
        write(tmp_path / f"{n + 1}.yaml", f"_BASE_: [{n}.yaml, {n}.yaml]")
    with pytest.raises(SfodError, match="more than 100 files"):
        training_config(tmp_path / "40.yaml")
