"""A training run from its config to its exported model."""

import copy
import logging
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils import comm

from sfod.checkpoint.resume import RESUME_FILE, describe, read_state
from sfod.checkpoint.weights import Weights, export, load_model
from sfod.deployment.own_library import library_result, write_for_own_library
from sfod.engine.output_folder import logging_to
from sfod.engine.trainer import Trainer
from sfod.errors import SfodError, some
from sfod.files import write_text
from sfod.methods import Domains, Guard, Method, build_method
from sfod.methods.default.statistics import copy_state
from sfod.modeling import Learner
from sfod.modeling.build import adapter_for
from sfod.registry import ADAPTERS
from sfod.solver.schedule import count_steps
from sfod.verdict import VERDICT_FILE

logger = logging.getLogger(__name__)

MODEL_FILE = "model_final.pth"
CONFIG_FILE = "config.yaml"


@dataclass
class Outcome:
    """A finished run: the exported weights, the learner, and what was skipped on the way."""

    weights: Weights
    learner: Learner
    skipped_images: list[str]
    failed_steps: int
    guard: Guard | None
    method: Method

    @property
    def kept_source(self) -> bool:
        """Whether the guard has shipped the source model, unchanged."""
        return self.guard is not None and self.guard.keeps_source


def check_output(cfg: CfgNode, resume: bool) -> None:
    """Refuse to write over the starting weights or another run."""
    folder = Path(cfg.OUTPUT_DIR)
    earlier = [folder / name for name in (MODEL_FILE, RESUME_FILE) if (folder / name).exists()]
    start = Path(cfg.MODEL.WEIGHTS).expanduser()
    if start.is_file() and any(start.samefile(path) for path in earlier):
        raise SfodError(
            f"The result would replace {start}, its own start. Use another output folder."
        )
    if (folder / RESUME_FILE).exists():
        if not resume:
            raise SfodError(f"{folder} already holds a run. Add --resume, or use another folder.")
    elif taken := [name for name in (MODEL_FILE, CONFIG_FILE) if (folder / name).exists()]:
        raise SfodError(f"{folder} already holds a run's {taken[0]}. Use another output folder.")
    elif (result := library_result(cfg)) and result.exists():
        raise SfodError(f"The result would replace {result}. Use another output folder.")


def build_learner(cfg: CfgNode, student: torch.nn.Module) -> Learner:
    """The config's meta-architecture around a plain model."""
    name = cfg.MODEL.META_ARCHITECTURE
    wrapper = Learner if name in ADAPTERS else META_ARCH_REGISTRY.get(name)
    return wrapper(cfg, student).to(cfg.MODEL.DEVICE)


def fit(
    cfg: CfgNode,
    start: Weights,
    classes: list[str],
    domains: Domains,
    resume: bool,
    evaluate: Callable[[Any], dict[str, float]] | None = None,
) -> Outcome:
    """Train, or continue to, and write the plain model.

    Args:
        evaluate: scores a plain model every `TEST.EVAL_PERIOD` steps. The figures are only logged.
    """
    cfg = cfg.clone()
    cfg.merge_from_list(["SOLVER.MAX_ITER", count_steps(cfg, len(domains.deployed))])
    folder = Path(cfg.OUTPUT_DIR)
    torch.manual_seed(max(cfg.SEED, 0))
    student = load_model(cfg, start, trained=domains.source is None or cfg.SFOD.LABELLED_TARGET)
    method, guard = build_method(cfg, domains), None
    guarded = cfg.SFOD.GUARD and method.wants_guard() and adapter_for(cfg).task == "detection"
    source = copy.deepcopy(student) if guarded else None  # before the learner changes it
    learner = build_learner(cfg, student)
    if start.trained:
        learner.hold_unsupervised_heads()
    method.check(learner)
    if source is not None:
        guard = Guard(source, learner, method)

    def current(name: str, selection: str) -> Weights:
        this_run = {
            "started_from": start.origin,
            "method": cfg.SFOD.RECIPE,
            "labelled": list(cfg.DATASETS.TRAIN),
            "target": list(cfg.SFOD.TARGET),
            "selection": selection,
        }
        return Weights(
            str(folder / name),
            learner.plain_state(),
            classes,
            source_statistics=start.source_statistics,
            selection=selection,
            layers=learner.plain_layers(),
            pixel_range=domains.deployed.pixel_range,
            lineage=[*start.lineage, this_run],
        )

    def write(weights: Weights) -> None:
        if comm.is_main_process():
            export(cfg, weights)

    def keep(step: int) -> None:
        write(current(f"model_{step:07}.pth", method.selection(learner, step)))

    # Processes may hold different data, and all of it describes the run.
    own = describe(cfg, domains.source, domains.target, start.state)
    described = dict(ChainMap(*comm.all_gather(own)))
    trainer = Trainer(cfg, learner, method, guard, described, keep, evaluate)
    resuming = resume and (folder / RESUME_FILE).exists()
    if resuming:
        trainer.restore(read_state(folder / RESUME_FILE, trainer.run, cfg))
    comm.synchronize()  # every process has looked at the folder before any writes to it
    with logging_to(folder):
        logger.info("From %s, at step %d.", start.origin or "random weights", trainer.step)
        for name in cfg.SFOD.IMPORTS:
            logger.info("Imported %s, as SFOD.IMPORTS asks.", name)
        if comm.is_main_process():  # it would be taken for the verdict on the new result
            (folder / VERDICT_FILE).unlink(missing_ok=True)
        if not resuming:
            trainer.begin(start.source_statistics)
        if comm.is_main_process():  # after the first save: a config alone is another tool's
            write_text(folder / CONFIG_FILE, cfg.dump(sort_keys=False, allow_unicode=True))
        trainer.train()
        statistics = method.finish(learner) or start.source_statistics
        if guard:
            guard.finish(trainer.step)
        selection = guard.selection() if guard else method.selection(learner, trainer.step)
        weights = replace(current(MODEL_FILE, selection), source_statistics=statistics)
        if guard and guard.keeps_source:
            state = {key: value.contiguous() for key, value in copy_state(source).items()}
            weights = replace(weights, state=state, layers=start.layers)
        write(weights)
        if comm.is_main_process() and learner.adapter.task == "detection":
            write_for_own_library(cfg, weights)
        skipped = sorted({file for files in comm.all_gather(domains.skipped) for file in files})
        if skipped:
            logger.warning("Skipped %d unreadable image(s): %s.", len(skipped), some(skipped))
        if trainer.failed_steps:
            logger.warning("Skipped %d step(s) that were not finite.", trainer.failed_steps)
    return Outcome(weights, learner.eval(), skipped, trainer.failed_steps, guard, method)
