#!/usr/bin/env python
"""Adapt to targets that invite harm, and fail if one does harm.

    tools/hard_targets.py generated DEMO [CASE ...]
    tools/hard_targets.py real BENCHMARK [CASE ...]

DEMO is the folder of a finished `sfod demo`, and BENCHMARK the folder with `data/` and `models/`.
No target has a domain shift, so there is much to lose and little to gain. Harm is a result more
than 0.5 AP50 below its source, or a loss of 2 in a class with 100 boxes. Targets and runs are kept
in output/hard_targets, and a second call only prints them.
"""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from experiments import CLASSES, model_files, steady_ap50
from footage import Footage, Generated, Real, Shot, with_sensor_noise, write_coco

import sfod
from sfod.checkpoint.weights import read_weights
from sfod.data import open_dataset
from sfod.demo import CONFIGS
from sfod.engine.run import MODEL_FILE
from sfod.engine.runtime import keep_freed_memory
from sfod.report.results import read_results

OUTPUT = Path("output/hard_targets")
MAX_LOSS = 0.5
MAX_CLASS_LOSS, CLASS_BOXES = 2, 100


def _sparse(footage: Footage, split: str, period: int) -> Iterator[Shot]:
    ordinary, empty = footage.ordinary(split), footage.empty(split)
    for index in count():
        if (shot := next(empty if index % period else ordinary, None)) is None:
            return
        yield shot


def _bursts(footage: Footage) -> Iterator[Shot]:
    random = np.random.default_rng(0)
    for shot in footage.ordinary("train"):
        yield from (with_sensor_noise(shot, random) for _ in range(25))


DATA: dict[str, Callable[[Footage], Iterator[Shot]]] = {
    "fixed_train": lambda footage: islice(footage.fixed_cameras("train", 33), 500),
    "fixed_val": lambda footage: islice(footage.fixed_cameras("val", 3), 240),
    "sparse_train": lambda footage: islice(_sparse(footage, "train", 20), 300),
    "sparse_val": lambda footage: islice(_sparse(footage, "val", 3), 240),
    "bursts_train": lambda footage: islice(_bursts(footage), 300),
    "cars_train": lambda footage: islice(footage.ordinary("train", only_cars=True), 300),
    "20_train": lambda footage: islice(footage.ordinary("train"), 20),
    "empty_train": lambda footage: islice(footage.empty("train"), 100),
    "train": lambda footage: islice(footage.ordinary("train"), 600),
    "val": lambda footage: islice(footage.ordinary("val"), 600),
}


@dataclass
class Case:
    """The names in `DATA` to adapt on and to score on, and how to adapt."""

    train: str
    val: str = "val"
    method: str = "default"
    overrides: dict[str, Any] = field(default_factory=dict)


CASES = {
    "fixed_cameras": Case("fixed_train", "fixed_val"),
    "fixed_cameras_high_rate": Case(
        "fixed_train", "fixed_val", overrides={"SOLVER.BASE_LR": 0.05, "SFOD.NORM.BLEND": 0}
    ),
    "fixed_cameras_mean_teacher": Case("fixed_train", "fixed_val", "mean_teacher"),
    "mostly_empty": Case("sparse_train", "sparse_val"),
    "near_duplicates": Case("bursts_train"),
    "one_class": Case("cars_train"),
    "no_shift": Case("train"),
    "20_images": Case("20_train"),
    "no_objects": Case("empty_train"),
    "high_rate": Case("train", overrides={"SOLVER.BASE_LR": 0.05}),
    "high_rate_mean_teacher": Case(
        "train", method="mean_teacher", overrides={"SOLVER.BASE_LR": 0.01, "SOLVER.MAX_ITER": 40}
    ),
}


class Outcome(NamedTuple):
    """The source model's score, the shipped model's, and which model that is.

    Attributes:
        worst_class: the least change in AP50 among the classes with `CLASS_BOXES` boxes.
    """

    before: float
    after: float
    worst_class: float
    model: str

    @property
    def harms(self) -> bool:
        """Whether the mean or a class loses too much."""
        return self.after < self.before - MAX_LOSS or self.worst_class <= -MAX_CLASS_LOSS


@dataclass
class Suite:
    """A source detector, footage of its own domain, and the figure that it is judged by."""

    config: Path
    weights: Path
    classes: list[str]
    footage: Footage
    metric: Callable[[dict[str, Any]], float]
    folder: Path

    def data(self, name: str) -> Path:
        """The folder of one of `DATA`, which is written on first use."""
        folder = self.folder / "data" / name
        if not (folder / "labels.json").exists():
            write_coco(folder, DATA[name](self.footage))
        return folder

    def _score(self, weights: Path, val: str, output: Path) -> dict[str, Any]:
        labels = self.data(val) / "labels.json"
        if str(labels) not in read_results(output):
            sfod.evaluate(self.config, weights, labels, output, classes=self.classes)
        return read_results(output)[str(labels)]

    def run(self, name: str, pretrained_teacher: bool = False) -> Outcome:
        """Adapt to one of `CASES`, unless that has been done, and score the result."""
        case, output = CASES[name], self.folder / name
        teacher: str | None = "none"
        if pretrained_teacher:
            teacher, output = None, self.folder / f"{name}_with_teacher"
        if not (output / MODEL_FILE).exists():
            files = (self.config, self.weights, self.data(case.train) / "images", output)
            sfod.adapt(*files, case.method, teacher=teacher, resume=True, overrides=case.overrides)
        source, shipped = read_weights(str(self.weights)), read_weights(str(output / MODEL_FILE))
        assert source.state and shipped.state
        before = after = self._score(self.weights, case.val, self.folder / "source")
        if not all(torch.equal(source.state[key].to(x), x) for key, x in shipped.state.items()):
            after = self._score(output / MODEL_FILE, case.val, output)
        frames = open_dataset(str(self.data(case.val) / "labels.json")).frames()
        boxes = Counter(name for frame in frames for name in frame.names)
        changes = [
            after["per_class_AP50"][name] - before["per_class_AP50"][name]
            for name in self.classes
            if boxes[name] >= CLASS_BOXES
        ]
        model = shipped.selection.split(":")[0]
        return Outcome(self.metric(before), self.metric(after), min(changes, default=0), model)


def open_suite(kind: str, folder: Path) -> Suite:
    """The suite on "generated" or "real" footage."""
    if kind == "generated":
        weights = folder / "source" / MODEL_FILE
        classes = list(read_weights(str(weights)).classes)
        files = (CONFIGS / "detector.yaml", weights)
        return Suite(*files, classes, Generated(), lambda result: result["AP50"], OUTPUT / kind)
    os.environ["DETECTRON2_DATASETS"] = str(folder / "data")
    return Suite(*model_files(folder / "models"), CLASSES, Real(), steady_ap50, OUTPUT / kind)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=["generated", "real"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--pretrained-teacher", action="store_true", help="as `sfod adapt` has it")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}")
    keep_freed_memory()
    suite = open_suite(arguments.kind, arguments.folder)
    rows = {
        name: suite.run(name, arguments.pretrained_teacher) for name in arguments.cases or CASES
    }
    print("\n| Case | Source | Shipped | Worst class | Model |\n|---|---|---|---|---|")
    for name, (before, after, worst_class, model) in rows.items():
        print(f"| `{name}` | {before:.1f} | {after:.1f} | {worst_class:+.1f} | {model} |")
    return int(any(outcome.harms for outcome in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
