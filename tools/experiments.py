"""The detection experiments of docs/results.md: each a function of its output folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

import sfod
from sfod.data import open_dataset
from sfod.data.classes import Labels
from sfod.data.dataset import OBJECT
from sfod.evaluation import Detections
from sfod.evaluation.prediction_files import write_coco
from sfod.files import read_json

OUTPUT = Path("output/results")
CLASSES = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]
SHIFTS = {  # unlabelled images, labelled val
    "day": ("bdd100k_daytime_train", "bdd100k_daytime_val"),
    "fog": ("bdd100k_fog/images/100k/train", "bdd100k_fog/images/100k/val"),
    "night": ("bdd100k_night_train", "bdd100k_night_val"),
}
_BRIEF = {"SOLVER.MAX_ITER": 20, "SFOD.SURVEY_IMAGES": 48}
RECIPES: dict[str, dict[str, Any]] = {  # and how each is shortened; all run without the guard
    "adabn": {},
    "mean_teacher": _BRIEF | {"SOLVER.MAX_ITER": 40},
    "soap": {},
    "tent": {},
    **dict.fromkeys(["shot", "rpl", "slr", "sentry", "s4t"], _BRIEF),
}
VARIATIONS: dict[str, dict[str, Any]] = {  # of the default method, each by one setting
    "1000_steps": {"SOLVER.MAX_ITER": 1000},
    "double_rate": {"SOLVER.BASE_LR": 2e-4},
    "half_rate": {"SOLVER.BASE_LR": 5e-5},
    "res5_trains": {"SFOD.FROZEN": []},
    "start_fraction": {"SFOD.START_FRACTION": 0.25},
    "whole_images": {"SFOD.VIEWS.focus": None},
    "larger_images": {"SFOD.VIEWS.rescale.scale": [1.0, 1.5]},
    "no_super_target": {"SFOD.VIEWS.super_target": None},
    "blur": {"SFOD.VIEWS.blur": {}},
    "erase": {"SFOD.VIEWS.erase": {}},
    "low_midpoint": {"SFOD.LOSSES.scored_boxes.midpoint": 0.25},
    "high_midpoint": {"SFOD.LOSSES.scored_boxes.midpoint": 0.4},
    "unbalanced": {"SFOD.METHOD.guarded.balance": 0.0},
    "no_ema_vote": {"SFOD.TEACHERS.ema": None},
    "early_ema_vote": {"SFOD.TEACHERS.ema": {"weight": 0.5, "start": 0.25}},
}
VARIED = [  # the experiments that each of those is tried on
    "night/default",
    "fog/default",
    "night/folded",
    "night/no_teacher",
    "fog/no_teacher",
    "night/30_labels",
]
_FINE_TUNING = {"SOLVER.MAX_ITER": 150, "SOLVER.IMS_PER_BATCH": 4}
_TERMS = {
    "image": "image_alignment",
    "instance": "instance_alignment",
    "consistency": "alignment_consistency",
}
DA_FASTER = ["none", "image", "image+instance", "image+instance+consistency"]


def model_files(models: Path) -> tuple[Path, Path]:
    """The config and the weights of the benchmark's detector."""
    return models / "bdd_day_r18_fpn.yaml", models / "bdd_day_r18_fpn.pth"


def steady_ap50(result: dict[str, Any]) -> float:
    """The mean over the three classes that have enough boxes."""
    return mean(result["per_class_AP50"][name] for name in ("person", "car", "truck"))


def fold(weights: Path, path: Path) -> Path:
    """Write a model with its batch-norm statistics folded away, as the model zoo ships them."""
    state = torch.load(weights, weights_only=True)["model"]
    state = {key: value for key, value in state.items() if "num_batches" not in key}
    for layer in [key.removesuffix("running_mean") for key in state if "running_mean" in key]:
        state[layer + "weight"] /= (state[layer + "running_var"] + 1e-5).sqrt()
        state[layer + "bias"] -= state[layer + "running_mean"] * state[layer + "weight"]
        state[layer + "running_mean"].zero_()
        state[layer + "running_var"].fill_(1 - 1e-5)
    torch.save({"model": state}, path)
    return path


def label_suggested(config: Path, weights: Path, data: str, count: int, folder: Path) -> Path:
    """The frames of `sfod suggest`, with the data set's own labels in place of a person's work."""
    path = folder / "corrected.json"
    if not path.exists():
        suggested = sfod.suggest(config, weights, data, count, folder, classes=CLASSES)
        images = read_json(suggested)["images"]
        labels = Labels(open_dataset(data), CLASSES, {})
        frames = {Path(frame.file_name).name: frame for frame in labels.frames}
        boxes = []
        for image in images:
            corners, classes, kinds = labels.boxes(frames[image["file_name"]])
            objects = kinds == OBJECT
            boxes.append(Detections(corners[objects], np.ones(objects.sum()), classes[objects]))
        write_coco(path, images, boxes, CLASSES, as_labels=True)
    return path


@dataclass
class Experiment:
    """Adapt the benchmark's detector to `shifts`, unless `method` is empty; score it on val."""

    models: Path
    shifts: Sequence[str]
    method: str = "default"
    overrides: dict[str, Any] = field(default_factory=dict)
    teacher: str | None = "none"
    folded: bool = False
    labelled: int = 0  # how many suggested frames train with their labels

    def __call__(self, output: Path) -> None:
        config, weights = model_files(self.models)
        targets = [SHIFTS[shift][0] for shift in self.shifts]
        model = {"SFOD.CLASSES": CLASSES} | (
            {"MODEL.RESNETS.NORM": "FrozenBN"} if self.folded else {}
        )
        output.mkdir(parents=True, exist_ok=True)
        if self.folded:
            weights = fold(weights, output / "folded.pth")
        settings = model | {"SFOD.TARGET": targets} | self.overrides
        if self.labelled:
            labels = label_suggested(config, weights, targets[0], self.labelled, output / "frames")
            settings |= {"DATASETS.TRAIN": [str(labels)]}
            settings |= {"SFOD.LABELLED_TARGET": self.method == "default"}
        if self.method:
            sfod.adapt(
                config,
                weights,
                targets[0],
                output,
                self.method,
                teacher=self.teacher,
                resume=True,
                overrides=settings,
            )
            weights = output / "model_final.pth"
        for shift in self.shifts:
            sfod.evaluate(config, weights, SHIFTS[shift][1], output, overrides=model)


def experiments(models: Path) -> dict[str, Experiment]:
    """By name: the shift, a slash, and the variant. A last `:N` is a further seed, and a last
    `+NAME` one of the `VARIATIONS`."""
    found = {"fog+night/no_teacher": Experiment(models, ["fog", "night"])}
    for shift in SHIFTS:
        on = partial(Experiment, models, [shift])
        variants = {
            "source": on(""),
            "default": on(teacher=None),
            "no_teacher": on(),
            **{f"default:{n}": on(teacher=None, overrides={"SEED": n}) for n in (1, 2)},
            **{f"no_teacher:{n}": on(overrides={"SEED": n}) for n in (1, 2)},
            **{name: on(name, short | {"SFOD.GUARD": False}) for name, short in RECIPES.items()},
            "soap_after_statistics": on("soap", {"SFOD.NORM.BLEND": 1.0, "SFOD.GUARD": False}),
            "folded": on(teacher=None, folded=True),
            "30_labels": on(teacher=None, labelled=30),
            "30_labels_alone": on("source", _FINE_TUNING, labelled=30),
        }
        for kept in DA_FASTER:
            off = {loss: None for term, loss in _TERMS.items() if term not in kept.split("+")}
            settings = {"DATASETS.TRAIN": [SHIFTS["day"][0]], "SFOD.LOSSES": off}
            variants[f"da_faster:{kept}"] = on("configs/recipes/da_faster_short.yaml", settings)
        found |= {f"{shift}/{name}": experiment for name, experiment in variants.items()}
    for name in VARIED:
        for variation, overrides in VARIATIONS.items():
            found[f"{name}+{variation}"] = replace(found[name], overrides=overrides)
    return found
