import json

import pytest
from detectron2.config import get_cfg
from pytest import approx
from support import ROOT, TINY, write

import sfod
from sfod import SfodError
from sfod.config import adaptation_config, training_config
from sfod.registry import enabled


def adapting(*overrides, method="soap", path=TINY):
    return adaptation_config(path, method, overrides)[0]


def test_adapt_takes_the_model_but_not_the_solver_or_data():
    cfg, trained_on = adaptation_config(TINY, "soap", ["SOLVER.MAX_ITER", "7"])
    assert (cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.INPUT.MIN_SIZE_TEST) == (4, 64)
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.SFOD.OPTIMIZER) == (0.001, 7, "sgd")
    assert (cfg.MODEL.META_ARCHITECTURE, cfg.SFOD.DETECTOR) == (
        "MeanTeacherRCNN",
        "GeneralizedRCNN",
    )
    assert (cfg.DATASETS.TRAIN, trained_on) == ((), ["cityscapes_train"])


def test_the_command_line_adds_changes_and_removes_components():
    cfg = adapting(
        *("SFOD.VIEWS.super_target.BETA", "0.5", "SFOD.VIEWS.blur", "{p: 1e-1}"),
        *("SFOD.LOSSES.image_alignment", "null", "SFOD.IMAGE_DISCRIMINATOR.pointwise.hidden", "8"),
        *("SFOD.CLASSES", "a, traffic light,3,d", "OUTPUT_DIR", "2024"),
    )
    assert cfg.SFOD.VIEWS == {
        "super_target": {"beta": 0.5, "estimator": "running"},
        "blur": {"p": 0.1},
    }
    assert list(enabled(cfg.SFOD.LOSSES)) == ["instance_alignment", "soft_pseudo_label"]
    assert enabled(cfg.SFOD.IMAGE_DISCRIMINATOR) == {"pointwise": {"hidden": 8}}
    assert (cfg.SFOD.CLASSES, cfg.OUTPUT_DIR) == (["a", "traffic light", "3", "d"], "2024")


def test_a_new_batch_size_rescales_what_was_not_given():
    cfg = adapting("SOLVER.IMS_PER_BATCH", "8")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.SFOD.EMA) == approx((0.002, 250, 0.9801))
    cfg = adapting("SOLVER.BASE_LR", "0.5", "SOLVER.IMS_PER_BATCH", "2", "SOLVER.MAX_ITER", "9")
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.SFOD.EMA) == approx((0.5, 9, 0.99**0.5))
    assert adapting("SOLVER.IMS_PER_BATCH", 16, method="tent").SOLVER.BASE_LR == approx(0.0005)


def test_a_longer_default_run_takes_smaller_steps_unless_they_are_given():
    def pace(*overrides, method="default"):
        cfg = adapting(*overrides, method=method)
        return cfg.SOLVER.BASE_LR, cfg.SFOD.EMA

    assert pace() == pace("SOLVER.MAX_ITER", 50) == (0.0001, 0.99)
    assert pace("SOLVER.MAX_ITER", "2400") == approx((0.00005, 0.997491))
    assert pace("SOLVER.MAX_ITER", 600, "SOLVER.IMS_PER_BATCH", 16) == approx((0.0001, 0.99))
    assert pace("SOLVER.MAX_ITER", 2400, "SOLVER.BASE_LR", 0.5, "SFOD.EMA", 0.9) == (0.5, 0.9)
    assert pace("SOLVER.MAX_ITER", 9999, method="soap") == pace(method="soap")


def test_a_dumped_config_loads_to_the_same(tmp_path):
    cfg = training_config(
        ROOT / "configs/sfod_foggy.yaml", ["SOLVER.IMS_PER_BATCH", 8, "SFOD.VIEWS.rescale", None]
    )
    again = training_config(write(tmp_path / "dump.yaml", cfg.dump(sort_keys=False)))
    assert json.dumps(again) == json.dumps(cfg)


def test_a_dump_from_another_detectron2_version_serves_as_a_detector(tmp_path):
    cfg = get_cfg()
    cfg.MODEL.ROI_BOX_HEAD.NOT_INVENTED_YET = True
    path = write(tmp_path / "config.yaml", "\ufeff" + cfg.dump().replace("\n", "\r\n"))
    assert adapting(path=path).MODEL.ROI_HEADS.NUM_CLASSES == 80


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["SOLVER.MAX_ITERS", "1"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER takes a value like"),
        (["SOLVER.MAX_ITER"], "stands alone"),
        (["SFOD.EMA", "1.5"], "between 0 and 1"),
        (["SFOD.SCOPE", "bn"], "all or backbone or norm"),
        (["SFOD.LOSSES.entropy", "1"], "mapping of arguments"),
        (["SFOD.RECIPE", "tnet"], "Did you mean tent"),
        (["SFOD.IMPORTS", "gone.py"], "no file at"),
        (["MODEL.META_ARCHITECTURE", "PanopticFPN"], "no adapter"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(SfodError, match=message):
        adapting(*overrides)


@pytest.mark.parametrize("tag", ["eval [\"open('{}', 'w')\"]", "os.mkdir ['{}']"])
def test_a_config_runs_no_code(tmp_path, tag):
    text = f"SEED: !!python/object/apply:{tag.format(tmp_path / 'ran')}"
    write(tmp_path / "base.yaml", text)
    with pytest.raises(SfodError, match="plain YAML"):
        adapting(path=write(tmp_path / "a.yaml", "_BASE_: base.yaml"))
    assert not (tmp_path / "ran").exists()


def test_retinanets_anchor_formula_is_read_without_eval(tmp_path):
    formula = "[[x, x * 2**(1.0/3), x * 2**(2.0/3) ] for x in [32, 64 ]]"
    text = f'MODEL:\n  ANCHOR_GENERATOR:\n    SIZES: !!python/object/apply:eval ["{formula}"]'
    sizes = adapting(path=write(tmp_path / "a.yaml", text)).MODEL.ANCHOR_GENERATOR.SIZES
    assert sizes[0] + sizes[1] == approx([32, 40.317, 50.797, 64, 80.635, 101.594], abs=1e-3)


def test_detectron2s_own_loader_reads_the_shipped_configs():
    for path in (ROOT / "configs").glob("*.yaml"):
        cfg = get_cfg()
        sfod.add_sfod_config(cfg)
        cfg.merge_from_file(str(path))
        assert f"output/{path.stem}" == cfg.OUTPUT_DIR
