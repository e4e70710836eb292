"""Run under torchrun by test_runs.py: after each method, both processes hold the same state."""

import sys
from pathlib import Path
from unittest import mock

import torch
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm
from support import (
    MODELS,
    changed,
    collect_garbage_rarely,
    detections,
    flat,
    losses_for,
    settings_for,
    shallow_resnets,
    tasks_of,
    weights_of,
)
from torch.nn.parallel import DistributedDataParallel

import sfod
from sfod.api.inputs import open_model
from sfod.engine.run import fit
from sfod.methods import open_domains
from sfod.methods.default import teacher

collect_garbage_rarely()
shallow_resnets().start()


@sfod.LABELERS.register()
def none_in_process_one(detections):
    return sfod.modeling.meta_arch.mean_teacher.threshold(
        detections, 2.0 if comm.get_rank() else 0.0, 2.0
    )


def states_of_both(state):
    arrays = {key: value.numpy() for key, value in state.items()}  # which pickle far faster
    return [{key: torch.from_numpy(x) for key, x in own.items()} for own in comm.all_gather(arrays)]


def check(name, recipe, task, *overrides):
    settings = settings_for(recipe, task) | {
        "MODEL.DEVICE": "cpu",
        "OUTPUT_DIR": f"{sys.argv[2]}/{task}/{name}",
        "SFOD.LABELER": {"none_in_process_one": {}},
        "SFOD.ACCUMULATE": 2,
        "SOLVER.IMS_PER_BATCH": 16 if task == "classification" else 8,
    }
    pairs = [*flat(settings), *overrides]
    start = open_model(MODELS[task], "", [*pairs, "MODEL.WEIGHTS", ""])[0].SFOD.PREPARATION or "erm"
    weights = Path(sys.argv[2], task, start, "model_final.pth")
    if task == "detection":
        weights = sys.argv[1]
    elif recipe == "erm":
        weights = ""
    elif not all(comm.all_gather(weights.exists())):
        check(start, start, task)
    cfg, weights, classes = open_model(MODELS[task], "", [*pairs, "MODEL.WEIGHTS", str(weights)])
    classes = classes or [f"class {index}" for index in range(7)]
    domains = open_domains(cfg, classes)
    if recipe == "dualadapt":  # the server has no target image, and the client no source image
        assert [domains.source, domains.target][1 - comm.get_rank()] is None
    outcome = fit(cfg, weights, classes, domains, resume=True)
    first, second = states_of_both(outcome.learner.state_dict())
    assert not changed(first, second), (name, changed(first, second))
    if comm.is_main_process():
        print(name, "identical")


for recipe in sorted(set(sfod.config.recipe_names()) - {"foundation"}):
    check(recipe, recipe, tasks_of(recipe)[0])
losses = {name: {"weight": 0.01} for name in losses_for("detection")}
check(
    "every_loss", "tent", "detection", "DATASETS.TRAIN", "cityscapes_train", "SFOD.LOSSES", losses
)
check("idle_stem", "default", "detection", "SFOD.LR_FACTORS.stem", 0)


@sfod.TEACHERS.register("fixed")
class Fixed(sfod.Teacher):
    name, classes = "fixed", ("car",)

    def detect(self, image, file_name):
        return detections([0, 0, 10, 10, 1, 0]) if comm.get_rank() else None


labels = ["DATASETS.TRAIN", "cityscapes_train", "SFOD.LABELLED_TARGET", True]
check("teacher", "default", "detection", "SFOD.TEACHERS.fixed", {}, *labels)
with mock.patch.multiple(teacher, look_hazy=lambda _: True, prefers_dehazing=lambda *_: True):
    check("haze", "default", "detection")


class Trainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return sfod.build_train_loader(cfg)


for architecture, sources in {"MeanTeacherRCNN": [], "DAFasterRCNN": ["cityscapes_train"]}.items():
    settings = {"MODEL.META_ARCHITECTURE": architecture, "DATASETS.TRAIN": sources}
    settings |= {"MODEL.WEIGHTS": sys.argv[1], "OUTPUT_DIR": f"{sys.argv[2]}/{architecture}"}
    settings |= {"SFOD.TARGET": ["cityscapes_val"], "MODEL.DEVICE": "cpu", "SOLVER.MAX_ITER": 3}
    # detectron2 would name a GPU to DistributedDataParallel.
    with mock.patch("detectron2.engine.defaults.create_ddp_model", DistributedDataParallel):
        trainer = Trainer(sfod.load_config(MODELS["detection"], flat(settings)))
    trainer.resume_or_load(resume=False)
    trainer.train()
    first, second = states_of_both(trainer.model.module.plain_state())
    assert not changed(first, second), (architecture, changed(first, second))
    assert "roi_heads.box_head.fc1.weight" in changed(first, weights_of(sys.argv[1]))
    if comm.is_main_process():
        print(architecture, "identical")
