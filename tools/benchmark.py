#!/usr/bin/env python
"""Time sfod against the same job built from stock detectron2 parts (tools/stock.py).

    tools/benchmark.py JOB --config-file D.yaml --weights W --dataset PATH [KEY VALUE ...]

A training job times whole steps, loading included, on the data set's images; DA-Faster also takes
it as the source. `evaluate` times reading, predicting and scoring all of it. Both sides have the
same detector, image size, batch, RoI counts and optimiser, and each a process of its own, so that
its peak memory is its own.
"""

import argparse
import contextlib
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import Any

import stock
import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model
from sfod.engine.inference import score
from sfod.engine.run import build_learner
from sfod.engine.runtime import keep_freed_memory
from sfod.engine.updater import Updater
from sfod.methods import Domains, build_method
from sfod.methods.domains import open_labels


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


def measure(ours: bool, arguments: argparse.Namespace) -> tuple[float, float, str]:
    """Images a second, peak memory in GB, and a remark."""
    job, data = arguments.job, [arguments.dataset]
    settings = ["MODEL.WEIGHTS", arguments.weights, "SFOD.TARGET", data]
    settings += ["DATASETS.TRAIN", data] * (job == "da_faster") + arguments.overrides
    cfg, weights, classes = open_model(arguments.config_file, job * (job != "evaluate"), settings)
    cuda, remark = cfg.MODEL.DEVICE.startswith("cuda"), ""
    if ours:
        keep_freed_memory()
    torch.manual_seed(0)
    model = load_model(cfg, weights, trained=False)
    if job == "evaluate":
        labels = open_labels(cfg, arguments.dataset, classes)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            duration, ap50 = (
                seconds(lambda: score(cfg, model, labels, "Scoring")["AP50"])
                if ours
                else seconds(stock.evaluate, cfg, model.state_dict(), labels, folder)
            )
        speed, remark = len(labels.frames) / duration, f"AP50 {ap50:.2f}"
    else:
        step = build_step(ours, cfg, model, classes)
        del model, weights
        with EventStorage():
            times = [seconds(step, number)[0] for number in range(2 + arguments.steps)]
            duration = median(times[2:])
            if cuda:
                remark = f"GPU busy {busy_share(step, len(times), duration):.0%}"
        speed = cfg.SOLVER.IMS_PER_BATCH / duration
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return speed, (torch.cuda.max_memory_allocated() if cuda else resident) / 1e9, remark


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["mean_teacher", "soap", "da_faster", "evaluate"])
    for option in ("--config-file", "--weights", "--dataset"):
        parser.add_argument(option, required=True)
    parser.add_argument("--steps", type=int, default=6, help="timed steps, after two to warm up")
    parser.add_argument("overrides", nargs="*")
    arguments, speeds = parser.parse_intermixed_args(), []
    for name in ("stock parts", "sfod"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            speed, memory, remark = pool.submit(measure, name == "sfod", arguments).result()
        speeds.append(speed)
        print(
            f"{name:<12}{speed:7.3f} images/s {memory:5.2f} GB {speed / speeds[0]:5.2f}× {remark}"
        )


if __name__ == "__main__":
    main()
