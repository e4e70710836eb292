"""The meta-architectures under detectron2's own trainer, and its hooks under sfod's."""

import json
import re
import runpy
import shutil
from itertools import islice

import pytest
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultTrainer, HookBase
from detectron2.engine.hooks import CallbackHook
from detectron2.modeling import build_model
from detectron2.structures import BoxMode
from detectron2.utils.events import EventStorage
from footage import Generated, Shot, write_coco
from support import ROOT, TINY, changed, results_of, run, weights_of, write

import sfod
from sfod.checkpoint.weights import read_weights


class Trainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return sfod.build_train_loader(cfg)


def stock_config(*settings):
    cfg = get_cfg()
    sfod.add_sfod_config(cfg)
    cfg.merge_from_file(str(TINY))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "SFOD.SURVEY_IMAGES", 4, *settings])
    return cfg


MEAN_TEACHER = ["MODEL.META_ARCHITECTURE", "MeanTeacherRCNN", "DATASETS.TRAIN", ()]
TARGET = ["SFOD.TARGET", ["foggy_cityscapes_0.02_train"]]


def test_the_worked_example_reaches_the_ap_of_sfod_train(sound, tmp_path, monkeypatch):
    page = (ROOT / "docs/own_trainer.md").read_text(encoding="utf-8")
    config, script = re.findall(r"```\w+\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "adapt.yaml", config), write(tmp_path / "train.py", script)
    write(tmp_path / "detector.yaml", f"_BASE_: {TINY}\nSFOD: {{OPTIMIZER: sgd}}")
    shutil.copy(sound, "model.pth")
    for name, split in {"foggy": "train", "val": "val"}.items():
        shots = islice(Generated().ordinary(split), 80)
        write_coco(tmp_path / name, (Shot(x.pixels // 4 + 150, x.objects) for x in shots))
    classes = ["person", "car", "truck", "bus"]
    labels = sfod.data.classes.Labels(sfod.data.open_dataset("val"), classes)
    records = [
        {"file_name": frame.file_name, "image_id": index, "height": 192, "width": 384}
        | {
            "annotations": [
                {"bbox": box.tolist(), "bbox_mode": BoxMode.XYXY_ABS, "category_id": int(label)}
                for box, label, _ in zip(*labels.boxes(frame))
            ]
        }
        for index, frame in enumerate(labels.frames)
    ]
    DatasetCatalog.register("own_val", lambda: records)
    MetadataCatalog.get("own_val").thing_classes = classes
    settings = ["SOLVER.MAX_ITER", "12", "SFOD.SURVEY_IMAGES", "80"]
    settings += [
        "DATASETS.TEST",
        "['own_val']",
        "MODEL.DEVICE",
        "cpu",
        "DATALOADER.NUM_WORKERS",
        "0",
    ]
    monkeypatch.setattr("sys.argv", ["train.py", *settings])
    stock = runpy.run_path("train.py")["trainer"]._last_eval_results["bbox"]["AP50"]
    run("train", "--config-file", "adapt.yaml", *settings, "OUTPUT_DIR", "own", "SFOD.GUARD", False)
    own = results_of(tmp_path / "own")["own_val"]
    assert stock == pytest.approx(own["AP50"], abs=2) and stock > own["source"]["AP50"] + 10

    read = sfod.evaluate("detector.yaml", "out/model_final.pth", "own_val", "again")
    assert read["own_val"]["AP50"] == pytest.approx(stock, abs=0.5)
    assert "roi_heads.box_head.fc1.weight" in changed(
        read_weights("out/model_final.pth").state, weights_of(sound)
    )


@pytest.mark.parametrize(
    "architecture", [MEAN_TEACHER, ["MODEL.META_ARCHITECTURE", "DAFasterRCNN"]], ids=["mean", "da"]
)
def test_with_the_same_random_numbers_both_trainers_give_the_same_weights(
    architecture, sound, tmp_path
):
    settings = [*architecture, "SFOD.TARGET", ["cityscapes_val"], "MODEL.WEIGHTS", str(sound)]
    settings += ["SFOD.OPTIMIZER", "sgd", "SOLVER.MAX_ITER", 4]
    settings += ["SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", "SOLVER.STEPS", ()]
    settings += ["SOLVER.WARMUP_ITERS", 2]
    settings += [
        "SFOD.SURVEY_IMAGES",
        4,
        "SFOD.EMA",
        0.9 if "MeanTeacherRCNN" in architecture else 0.0,
        "MODEL.DEVICE",
        "cpu",
    ]
    sfod.train(TINY, overrides=[*settings, "SFOD.GUARD", False, "OUTPUT_DIR", tmp_path / "own"])

    torch.manual_seed(0)
    trainer = Trainer(stock_config(*settings, "OUTPUT_DIR", str(tmp_path)))
    seed = CallbackHook(before_step=lambda x: torch.manual_seed(hash((0, x.iter, 0)) % 2**32))
    trainer.register_hooks([seed])
    trainer.resume_or_load(resume=False)
    trainer.train()
    own, stock, start = weights_of(tmp_path / "own"), trainer.model.plain_state(), weights_of(sound)
    for key in ("backbone.stem.conv1.weight", "roi_heads.box_head.fc1.weight"):
        assert (own[key] - stock[key]).norm() < 0.02 * (own[key] - start[key]).norm()


def test_the_teacher_follows_each_optimiser_step_and_a_resumed_run_goes_on(sound, tmp_path):
    settings = [*MEAN_TEACHER, *TARGET, "MODEL.WEIGHTS", str(sound), "OUTPUT_DIR", str(tmp_path)]
    trainer = Trainer(stock_config(*settings, "SOLVER.MAX_ITER", 1, "SFOD.EMA", 0.75))
    trainer.resume_or_load(resume=False)
    trainer.train()
    key, start = "roi_heads.box_head.fc1.weight", weights_of(sound)
    student, teacher = trainer.model.student.state_dict(), trainer.model.teacher.state_dict()
    assert not torch.equal(student[key], start[key])
    torch.testing.assert_close(
        teacher[key], 0.75 * start[key] + 0.25 * student[key], atol=1e-7, rtol=0
    )
    statistics = "backbone.stem.conv1.norm.running_var"
    assert (teacher[statistics] < start[statistics]).all()  # fog has less contrast

    resumed = Trainer(stock_config(*settings, "SOLVER.MAX_ITER", 2, "SFOD.SURVEY_IMAGES", 2))
    resumed.resume_or_load(resume=True)
    resumed.train()
    assert resumed.model.foreign_trainer.steps == 2
    assert torch.equal(resumed.model.student.state_dict()[statistics], student[statistics])


def test_da_faster_learns_to_tell_the_domains_apart(sound, tmp_path):
    settings = ["MODEL.META_ARCHITECTURE", "DAFasterRCNN", *TARGET, "MODEL.WEIGHTS", str(sound)]
    cfg = stock_config(*settings, "OUTPUT_DIR", str(tmp_path), "SOLVER.MAX_ITER", 30)
    cfg.SFOD.IMAGE_DISCRIMINATOR.pointwise = CfgNode({"std": 0.05})
    batch = next(sfod.build_train_loader(cfg))
    assert ["instances" in record for record in batch] == [True, True, False, False]
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    # A batch that is compared with itself cannot get below log 2.
    assert trainer.storage.history("loss_image_alignment").median(10) < 0.65


@pytest.mark.parametrize("name", ["MeanTeacherRCNN", "DAFasterRCNN"])
def test_without_target_images_they_refuse(name):
    cfg = stock_config("MODEL.META_ARCHITECTURE", name)
    with pytest.raises(sfod.SfodError, match="no target images"):
        sfod.build_train_loader(cfg)
    labelled = next(
        sfod.build_train_loader(stock_config("MODEL.META_ARCHITECTURE", name, *TARGET))
    )[:2]
    with EventStorage(), pytest.raises(sfod.SfodError, match=f"{name} has no target"):
        build_model(cfg)(labelled)


def test_a_fixed_teacher_is_not_taken_for_the_result(sound, tmp_path):
    model = build_model(stock_config(*MEAN_TEACHER, "SFOD.EMA", 1.0))
    model.student.load_state_dict(weights_of(sound))
    torch.save({"model": model.state_dict()}, tmp_path / "both.pth")
    assert not changed(read_weights(str(tmp_path / "both.pth")).state, weights_of(sound))


@sfod.HOOKS.register()
class Counter(HookBase):
    calls = []  # noqa: RUF012

    def __init__(self, start):
        self.count = start

    def before_train(self):
        self.calls.append(("before", self.trainer.start_iter))

    def after_step(self):
        self.count += 1
        self.trainer.storage.put_scalar("count", self.count, smoothing_hint=False)

    def after_train(self):
        self.calls.append(("after", self.trainer.iter))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_detectron2_hook_runs_and_resumes_under_sfods_trainer(adapt):
    adapt("SFOD.HOOKS.Counter.start", 100)
    folder = adapt("SFOD.HOOKS.Counter.start", 100, "SOLVER.MAX_ITER", 5, "--resume")
    assert Counter.calls == [("before", 0), ("after", 3), ("before", 3), ("after", 5)]
    assert json.loads((folder / "metrics.json").read_text().splitlines()[-1])["count"] == 105


def test_a_recorded_pixel_range_is_not_passed_over(sound, tmp_path):
    torch.save({"model": weights_of(sound), "pixel_range": [10, 4000]}, tmp_path / "thermal.pth")
    settings = [*MEAN_TEACHER, *TARGET, "MODEL.WEIGHTS", str(tmp_path / "thermal.pth")]
    with pytest.raises(sfod.SfodError, match=r"set SFOD.PIXEL_RANGE to its \[10, 4000\]"):
        sfod.build_train_loader(stock_config(*settings))
    assert next(sfod.build_train_loader(stock_config(*settings, "SFOD.PIXEL_RANGE", [10, 4000])))
