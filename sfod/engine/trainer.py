"""The training loop: saving, resuming, stopping and recovering."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, JSONWriter, TensorboardXWriter
from torch import Tensor

from sfod.checkpoint.resume import RESUME_FILE
from sfod.checkpoint.serialization import read_file, save_file
from sfod.config import shipped_value
from sfod.engine.alarms import Alarms
from sfod.engine.hooks import HookRunner
from sfod.engine.runtime import limit_kept_memory
from sfod.engine.updater import Updater
from sfod.errors import SfodError, some
from sfod.losses.distributed import all_sum
from sfod.methods import Guard, Method
from sfod.methods.base import evaluating
from sfod.modeling import Learner
from sfod.progress import track
from sfod.registry import enabled

logger = logging.getLogger(__name__)

_LOG_PERIOD = 10
_STREAK = 5  # steps in a row that are not finite before the run rolls back
_ROLLBACKS = 2
_SAVE_SECONDS = 120  # between saves before the first step


class Interrupted(SfodError):
    """The run was asked to stop, and has saved."""


class Trainer:
    """Runs any method on any model.

    Args:
        run: a description of the run, stored for a later resume to compare with.
        keep: exports the model after a step, every `SFOD.KEEP_PERIOD`.
        evaluate: scores the model after a step, every `TEST.EVAL_PERIOD`.

    Attributes:
        failed_steps: how many steps were skipped for a loss or gradient that was not finite.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: Learner,
        method: Method,
        guard: Guard | None,
        run: Mapping[str, str],
        keep: Callable[[int], None],
        evaluate: Callable[[Any], dict[str, float]] | None,
    ) -> None:
        self.guard, self.keep, self.evaluate = guard, keep, evaluate
        self.cfg, self.model, self.method, self.run = cfg, model, method, run
        self.folder = Path(cfg.OUTPUT_DIR)
        self.updater = Updater(cfg, model, method)
        self.hooks = HookRunner(cfg, self.updater)
        self.step = self.failed_steps = 0
        self._stop = False

    def begin(self, source_statistics: Mapping[str, Tensor]) -> None:
        """Start a new run."""
        self.method.prepare(self.model, source_statistics)
        if self.guard:
            self.guard.prepare()
        self.save()

    def restore(self, state: dict[str, Any]) -> None:
        """Continue from a resume file's content."""
        self.updater.load_state_dict(state)
        if self.guard:
            self.guard.load_state_dict(state["guard"])
        self.hooks.load_state_dict(state["hooks"])
        self.step, self.failed_steps = state["step"], state["failed_steps"]
        for loader in self.method.domains.loaders:
            loader.skipped.update(set(state["skipped_images"]) & set(loader.files))

    def save(self) -> None:
        """Replace the resume file."""
        if comm.is_main_process():
            progress = {"step": self.step, "failed_steps": self.failed_steps, "run": dict(self.run)}
            progress["skipped_images"] = self.method.domains.skipped
            progress["hooks"] = self.hooks.state_dict()
            progress["guard"] = self.guard.state_dict() if self.guard else {}
            save_file(self.folder / RESUME_FILE, self.updater.state_dict() | progress)
        comm.synchronize()

    def train(self) -> None:
        """Step until `SOLVER.MAX_ITER`, rolling back at half the rate when training diverges."""
        with self._stopping_on_signals(), EventStorage(self.step) as storage:
            finished = self.step >= self.cfg.SOLVER.MAX_ITER
            in_vain = self._steps_are_in_vain()
            if not finished:
                if self.guard:
                    self._work_through(self.guard.groundwork())
                self.method.pretrain(self.model)
                self.updater.skip_idle_parameters()
                if not in_vain:
                    self._work_through(self.method.groundwork(self.model))
            if self.guard and self.step == 0:
                self.guard.start()
            if self.step == 0 or not finished:
                self.save()  # a roll-back needs the groundwork and the guard's scores
            if finished:
                return
            if in_vain:
                logger.warning("Not training. Set SOLVER.MAX_ITER to train all the same.")
                return
            if not all(group for loader in self.method.domains.loaders for group in loader.groups):
                logger.warning("Not training: every image is a near-duplicate of a held-out one.")
                return
            with self.hooks.training(storage, self.step):
                self._train_with_rollbacks(storage)

    def _steps_are_in_vain(self) -> bool:
        """Whether the guard would ship no trained model, and the user has asked for no steps: the
        schedule is the recipe's own, and nothing looks at the model on the way."""
        cfg = self.cfg
        own_schedule = 0 < cfg.SFOD.EPOCHS == shipped_value(cfg, "SFOD.EPOCHS")
        watched = cfg.SFOD.KEEP_PERIOD or cfg.TEST.EVAL_PERIOD or enabled(cfg.SFOD.HOOKS)
        unjudged = self.guard is not None and not self.guard.judges_training
        return unjudged and own_schedule and not watched

    def _train_with_rollbacks(self, storage: EventStorage) -> None:
        for _ in range(_ROLLBACKS):
            if self._train_until_diverged(storage):
                return
            damping = self.updater.damping / 2
            self.restore(read_file(self.folder / RESUME_FILE) | {"failed_steps": self.failed_steps})
            self.updater.damping = damping
            logger.warning(
                "Rolling back to step %d, at %g times the learning rate.", self.step, damping
            )
        if not self._train_until_diverged(storage):
            raise SfodError(
                f"Training diverged {_ROLLBACKS + 1} times; log.txt names the losses and images.\n"
                f"Lower SOLVER.BASE_LR, and check INPUT.FORMAT, MODEL.PIXEL_MEAN and "
                f"MODEL.PIXEL_STD."
            )

    def _any(self, flag: bool) -> bool:
        """Whether it holds in any process."""
        if comm.get_world_size() == 1:
            return flag
        return bool(all_sum(torch.tensor(int(flag), device=self.model.device)))

    def _work_through(self, groundwork: Iterator[None]) -> None:
        saved = time.monotonic()
        for _ in groundwork:
            stop = self._any(self._stop)
            if stop or self._any(time.monotonic() - saved > _SAVE_SECONDS):
                self.save()
                saved = time.monotonic()
            if stop:
                raise Interrupted("Stopped while preparing the images. Continue with --resume.")

    def _train_until_diverged(self, storage: EventStorage) -> bool:
        """Returns whether it reached the end."""
        solver, streak = self.cfg.SOLVER, 0
        batches = self.method.batches(self.step)
        alarms = Alarms()
        with ExitStack() as stack:
            writers = []
            if comm.is_main_process() and self.step < solver.MAX_ITER:
                json = JSONWriter(str(self.folder / "metrics.json"), _LOG_PERIOD)
                board = TensorboardXWriter(str(self.folder), _LOG_PERIOD)
                writers = [stack.enter_context(closing(writer)) for writer in (json, board)]
            for step in track(range(self.step, solver.MAX_ITER), "Training"):
                self.hooks.iter = step
                self.hooks.before_step()
                started, batch = time.perf_counter(), next(batches)
                losses, failed = self.updater(batch, step)
                self.step, last = step + 1, step + 1 == solver.MAX_ITER
                streak = streak + 1 if failed else 0
                if failed:
                    self.failed_steps += 1
                    names = some((record["file_name"] for part in batch for record in part), 8)
                    level = logging.WARNING if self.failed_steps == 1 else logging.INFO
                    logger.log(
                        level, "Skipping step %d: %s is not finite on %s.", step, failed[0], names
                    )
                    if streak >= min(_STREAK, solver.MAX_ITER):
                        return False
                else:
                    rate = self.updater.optimizers[0].param_groups[0]["lr"]
                    storage.put_scalars(**losses, time=time.perf_counter() - started)
                    storage.put_scalar("lr", rate, smoothing_hint=False)
                    alarms.watch(step, {name: x for name, (x, _) in storage.latest().items()})
                period = self.cfg.TEST.EVAL_PERIOD
                scoring = period and (self.step % period == 0 or last)
                if scoring and self.evaluate:
                    with evaluating(self.model):
                        figures = self.evaluate(self.model.exported)
                    storage.put_scalars(**figures, smoothing_hint=False)
                if self.guard and self.guard.after_step(self.step):
                    self.updater.restart(damping=0.25)
                self.hooks.after_step()
                if self.step % _LOG_PERIOD == 0 or last or scoring:
                    logger.info(
                        "Step %d: %s",
                        self.step,
                        ", ".join(f"{k} {v:.4g}" for k, v in losses.items()),
                    )
                    for writer in writers:
                        writer.write()
                if (period := self.cfg.SFOD.KEEP_PERIOD) and self.step % period == 0 and not last:
                    self.keep(self.step)
                limit_kept_memory()
                stop = self._any(self._stop)
                # Never replace the last good state in the middle of a streak.
                if not failed and (stop or last or self.step % solver.CHECKPOINT_PERIOD == 0):
                    self.save()
                if stop:
                    raise Interrupted(f"Stopped after step {self.step}. Continue with --resume.")
        return True

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM let the step finish and save."""

        def ask(number: int, frame: object) -> None:
            self._stop = True

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, ask))
            yield
