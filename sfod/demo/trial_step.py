"""One real step of the default method on generated images, to show that a device can adapt."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

from detectron2.utils.events import EventStorage

from sfod.config import adaptation_config
from sfod.demo import CONFIGS
from sfod.demo.scenes import write_cityscapes
from sfod.engine.run import build_learner
from sfod.engine.updater import Updater
from sfod.errors import SfodError
from sfod.methods import build_method, open_domains
from sfod.modeling.build import build_plain


def take_trial_step(device: str, precision: str) -> None:
    """Choose statistics, label two images and train on them, with the demo's untrained detector."""
    with TemporaryDirectory() as folder:
        write_cityscapes(Path(folder), "train", 2)
        settings = ["MODEL.DEVICE", device, "SFOD.PRECISION", precision]
        settings += ["SOLVER.MAX_ITER", "1", "SOLVER.IMS_PER_BATCH", "2"]
        target = ["SFOD.TARGET", [str(Path(folder, "leftImg8bit_foggy"))]]
        cfg, _ = adaptation_config(CONFIGS / "detector.yaml", "default", [*settings, *target])
        try:
            learner = build_learner(cfg, build_plain(cfg).eval())
            method = build_method(cfg, open_domains(cfg, []))
            method.check(learner)
            updater = Updater(cfg, learner, method)
            method.prepare(learner, {})
            method.pretrain(learner)
            list(method.groundwork(learner))
            with EventStorage():
                losses, _ = updater(next(method.batches(0)), 0)
        except (RuntimeError, NotImplementedError) as error:  # how PyTorch reports a missing kernel
            raise SfodError(f"An adaptation step fails on {device}: {error}") from error
    if not 0 < losses["gradient_norm"] < math.inf:
        raise SfodError(f"An adaptation step on {device} gives no usable gradient: {losses}")
