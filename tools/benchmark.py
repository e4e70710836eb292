#!/usr/bin/env python
"""Time sfod against the same job built from stock detectron2 parts (tools/stock.py).

    tools/benchmark.py JOB --config-file D.yaml --weights W --dataset PATH [KEY VALUE ...]

A training job times whole steps, loading included, on the data set's images; DA-Faster also takes
it as the source. `evaluate` times reading, predicting and scoring all of it. `predict` takes a
folder of images or a video in its place, and times all of `sfod predict --no-draw` against a loop
over `DefaultPredictor`. Both sides have the same detector, image size, batch, RoI counts and
optimiser, and each a process of its own, so that its peak memory is its own.
"""

import argparse
import contextlib
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import stock
import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

import sfod
from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model
from sfod.engine.inference import score
from sfod.engine.run import build_learner
from sfod.engine.runtime import keep_freed_memory
from sfod.engine.updater import Updater
from sfod.files import read_json
from sfod.methods import Domains, build_method
from sfod.methods.domains import open_labels


class Job(NamedTuple):
    """The command line's arguments."""

    name: str
    config_file: Path
    weights: Path
    dataset: str
    overrides: list[str]
    steps: int = 6


class Measurement(NamedTuple):
    """Images a second, peak memory in GB, and a remark."""

    speed: float
    memory: float
    remark: str


def seconds(job: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """How long a call takes, and its result."""
    start, result = time.perf_counter(), job(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def build_step(ours: bool, cfg: CfgNode, model: Any, classes: list[str]) -> stock.Step:
    """A function that takes the training step with a given number."""
    learner, domains = build_learner(cfg, model), Domains.open(cfg, classes)
    if not ours:
        return stock.Stock(cfg, learner, domains)
    method = build_method(cfg, domains)
    updater, batches = Updater(cfg, learner, method), method.batches(0)
    return lambda number: updater(next(batches), number)


def busy_share(step: stock.Step, number: int, duration: float) -> float:
    """The time of one more step's GPU kernels, as a share of a step's usual duration."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(step, number)
    return sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / duration


def time_training(job: Job, cfg: CfgNode, step: stock.Step) -> tuple[float, str]:
    """Images a second in the median step, and a remark."""
    with EventStorage():
        times = [seconds(step, number)[0] for number in range(2 + job.steps)]
        duration, remark = median(times[2:]), ""
        if cfg.MODEL.DEVICE.startswith("cuda"):
            remark = f"GPU busy {busy_share(step, len(times), duration):.0%}"
    return cfg.SOLVER.IMS_PER_BATCH / duration, remark


def predict(job: Job, folder: str) -> int:
    """`sfod predict`. Returns the number of images."""
    files = (job.config_file, job.weights, job.dataset, folder)
    return len(read_json(sfod.predict(*files, draw=False, overrides=job.overrides))["images"])


def measure(ours: bool, job: Job) -> Measurement:
    """One side of a job."""
    trains, data = job.name not in ("evaluate", "predict"), [job.dataset]
    settings = ["SFOD.TARGET", data] + ["DATASETS.TRAIN", data] * (job.name == "da_faster")
    method = job.name if trains else ""
    cfg, weights, classes = open_model(
        job.config_file, method, settings + job.overrides, job.weights
    )
    if ours:
        keep_freed_memory()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        if trains:
            step = build_step(ours, cfg, load_model(cfg, weights), classes)
            del weights
            speed, remark = time_training(job, cfg, step)
        elif job.name == "predict":
            duration, images = (
                seconds(predict, job, folder) if ours else seconds(stock.predict, cfg, Path(*data))
            )
            speed, remark = images / duration, ""
        else:
            model, labels = load_model(cfg, weights), open_labels(cfg, job.dataset, classes)
            duration, ap50 = (
                seconds(lambda: score(cfg, model, labels, "Scoring")["AP50"])
                if ours
                else seconds(stock.evaluate, cfg, model.state_dict(), labels, folder)
            )
            speed, remark = len(labels.frames) / duration, f"AP50 {ap50:.2f}"
    memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if cfg.MODEL.DEVICE.startswith("cuda"):
        memory = torch.cuda.max_memory_allocated()
    return Measurement(speed, memory / 1e9, remark)


def compare(job: Job) -> list[Measurement]:
    """Stock parts, and then sfod."""
    measurements = []
    for ours in (False, True):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            measurements.append(pool.submit(measure, ours, job).result())
    return measurements


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "name", choices=["mean_teacher", "soap", "da_faster", "evaluate", "predict"]
    )
    for option in ("--config-file", "--weights"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after two to warm up")
    parser.add_argument("overrides", nargs="*")
    sides = compare(Job(**vars(parser.parse_intermixed_args())))
    for name, (speed, memory, remark) in zip(("stock parts", "sfod"), sides):
        ratio = speed / sides[0].speed
        print(f"{name:<12}{speed:7.3f} images/s {memory:5.2f} GB {ratio:5.2f}× {remark}")


if __name__ == "__main__":
    main()
