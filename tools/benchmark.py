#!/usr/bin/env python
"""Time whole teacher-student steps, loading included: sfod's against one from stock parts.

    tools/benchmark.py --config-file DETECTOR.yaml --weights W --images DIR [KEY VALUE ...]

Both sides use the same detector, image size, batch, RoI counts, threshold and optimiser, and each
runs in a process of its own so that its peak memory is its own.
"""

import argparse
import copy
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances
from detectron2.utils.events import EventStorage
from PIL import Image, ImageFilter
from torchvision import transforms

from sfod.api.common import open_model
from sfod.engine.run import build_learner
from sfod.engine.runtime import keep_freed_memory
from sfod.engine.updater import Updater
from sfod.engine.weights import load_model
from sfod.methods import Domains, build_method

Step = Callable[[int], object]


class TwoViews:
    """detectron2's mapper, plus the usual strong view made with PIL."""

    def __init__(self, cfg: CfgNode) -> None:
        self.weak = DatasetMapper(cfg)
        jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4)], 0.8)
        self.colour = transforms.Compose([jitter, transforms.RandomGrayscale(0.2)])

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        record = self.weak(record)
        picture = self.colour(Image.fromarray(record["image"].permute(1, 2, 0).numpy()))
        if np.random.rand() < 0.5:
            picture = picture.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2)))
        return record | {"strong": torch.from_numpy(np.array(picture)).permute(2, 0, 1)}


def stock_step(cfg: CfgNode, loaded: Any, domains: Domains) -> Step:
    """The step as papers write it: float32 on a CPU, and autocast on a GPU."""
    student = GeneralizedRCNN(cfg).to(cfg.MODEL.DEVICE)
    student.load_state_dict(loaded.state_dict())
    teacher = copy.deepcopy(student).eval()
    student.backbone.eval()  # stored statistics, as in the recipe
    optimizer = torch.optim.AdamW(student.parameters(), cfg.SOLVER.BASE_LR)
    records = [{"file_name": name} for name in domains.deployed.files]
    batches = iter(build_detection_train_loader(cfg, mapper=TwoViews(cfg), dataset=records))

    def step(number: int) -> None:
        batch, inputs = next(batches), []
        with torch.autocast(
            student.device.type, torch.bfloat16, enabled=student.device.type == "cuda"
        ):
            with torch.no_grad():
                detections = teacher.inference(batch, do_postprocess=False)
            for record, found in zip(batch, detections):
                sure = found[found.scores >= cfg.SFOD.LABELER.threshold.score]
                labels = Instances(
                    sure.image_size, gt_boxes=sure.pred_boxes, gt_classes=sure.pred_classes
                )
                inputs.append({"image": record["strong"], "instances": labels})
            loss = torch.stack(list(student(inputs).values())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        old, new = teacher.state_dict(), student.state_dict()
        teacher.load_state_dict(
            {k: old[k] * cfg.SFOD.EMA + new[k] * (1 - cfg.SFOD.EMA) for k in old}
        )

    return step


def sfod_step(cfg: CfgNode, loaded: Any, domains: Domains) -> Step:
    """The step of `sfod adapt --method mean_teacher`."""
    keep_freed_memory()
    updater = Updater(cfg, build_learner(cfg, loaded), build_method(cfg, domains))
    batches = domains.batches(cfg.SOLVER.IMS_PER_BATCH, 0)
    return lambda number: updater(next(batches), number)


def measure(build: Callable[..., Step], arguments: argparse.Namespace) -> tuple[float, float]:
    """Images a second at the median step, and peak memory in GB."""
    settings = ["MODEL.WEIGHTS", arguments.weights, "SFOD.TARGET", [arguments.images]]
    cfg, weights, _ = open_model(
        arguments.config_file, "mean_teacher", [*settings, *arguments.overrides]
    )
    step = build(cfg, load_model(cfg, weights, trained=False), Domains.open(cfg, []))
    cuda, times = cfg.MODEL.DEVICE.startswith("cuda"), []
    with EventStorage():
        for number in range(2 + arguments.steps):
            start = time.perf_counter()
            step(number)
            if cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    peak = (
        torch.cuda.max_memory_allocated()
        if cuda
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return cfg.SOLVER.IMS_PER_BATCH / median(times[2:]), peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for option in ("--config-file", "--weights", "--images"):
        parser.add_argument(option, required=True)
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after two to warm up")
    parser.add_argument("overrides", nargs="*")
    arguments, speeds = parser.parse_args(), []
    for name, build in {"stock parts": stock_step, "sfod": sfod_step}.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            speed, memory = pool.submit(measure, build, arguments).result()
        speeds.append(speed)
        print(f"{name:<12}{speed:6.2f} images/s {memory:6.2f} GB {speed / speeds[0]:6.2f}×")


if __name__ == "__main__":
    main()
