"""The method interface, and the method that recipes configure."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn
from torch.optim import Optimizer

from sfod.config import shipped_value
from sfod.data.loader import Input, LabeledLoader, Loader
from sfod.errors import SfodError
from sfod.losses import FeatureRestoration, Rows
from sfod.losses.needs import Need
from sfod.methods.domains import Domains
from sfod.methods.requirements import check_requirements
from sfod.modeling import Learner, Term
from sfod.modeling.adapters import Pass
from sfod.modeling.layers import layers_of
from sfod.modeling.norms.batch_norm import (
    NO_STATISTICS,
    folded_layers,
    measure_statistics,
    rebase,
    statistics_layers,
)
from sfod.progress import track
from sfod.registry import METHODS, enabled
from sfod.solver.optimizers import build_optimizers

logger = logging.getLogger(__name__)


@METHODS.register("standard")
class Method(nn.Module):
    """The stages of a run. The trainer owns the loop, and the model owns the losses.

    A subclass overrides the stages that it needs. Its buffers are saved with the run, and its
    constructor takes its config arguments.
    """

    cfg: CfgNode
    domains: Domains
    takes_teachers = False  # whether it obeys SFOD.TEACHERS and SFOD.LABELLED_TARGET

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def open_domains(cls, cfg: CfgNode, classes: list[str]) -> Domains:
        """The data that this process trains on."""
        return Domains.open(cfg, classes)

    def check(self, model: Learner) -> None:
        """Refuse a run that cannot work, before anything is written."""
        check_requirements(self.cfg, model)
        # A method class of the user's own runs over the default recipe, which names teachers.
        shipped = shipped_value(self.cfg, "SFOD.TEACHERS") or {}
        named = enabled(self.cfg.SFOD.TEACHERS)
        if any(shipped.get(name) != named[name] for name in named) and not self.takes_teachers:
            raise SfodError("Only the default method takes --teacher or SFOD.TEACHERS.")
        if self.cfg.SFOD.LABELLED_TARGET and not self.takes_teachers:
            raise SfodError("Only the default method takes --labels or SFOD.LABELLED_TARGET.")

    def wants_guard(self) -> bool:
        """Whether a detector's run is guarded, unless `SFOD.GUARD` is off: if it is source-free."""
        return not self.cfg.DATASETS.TRAIN

    @property
    def labelled_target(self) -> LabeledLoader | None:
        """The labelled images, if `SFOD.LABELLED_TARGET` says that they are from the target."""
        return self.domains.source if self.cfg.SFOD.LABELLED_TARGET else None

    @property
    def trains(self) -> bool:
        """Whether it takes any step."""
        return self.cfg.SOLVER.MAX_ITER > 0

    @property
    def images_shown(self) -> int:
        """How many images of each domain the schedule shows, with repeats."""
        return self.cfg.SOLVER.MAX_ITER * self.cfg.SOLVER.IMS_PER_BATCH

    @property
    def images_needed(self) -> int:
        """How many distinct target images it can make use of."""
        return self.images_shown

    def prepare(self, model: Learner, source_statistics: Mapping[str, Tensor]) -> None:
        """Before the first step; not on resuming. `source_statistics` come from the checkpoint."""
        for name, loss in model.objective.losses.items():
            if isinstance(loss, FeatureRestoration):
                self._fit_source(model, name, loss, source_statistics)
        if self.cfg.SFOD.NORM.BLEND > 0 and self.domains.target is not None:
            self.adapt_statistics(model)
            model.reset_teacher()
        model.prepare(partial(self.calibration_passes, model, "Mean image"))

    def pretrain(self, model: Learner) -> None:
        """After `prepare`, once the guard has held its images out: teach the model without steps.
        A resumed run calls it again, so it must remember having done so."""

    def groundwork(self, model: Learner) -> Iterator[None]:
        """Long work that the steps need. The run may be saved and stopped wherever this yields, and
        calls it again on resuming, so it must keep its progress in the method's state."""
        yield from ()

    def adapt_statistics(self, model: Learner) -> None:
        """The statistics step."""
        if not statistics_layers(model.student):
            logger.warning("Adapting without the statistics step: %s", NO_STATISTICS)
            return
        with evaluating(model):
            passes = self.calibration_passes(model, "Target statistics")
            measure_statistics(model.student, passes, model.rois, self.cfg.SFOD.NORM.BLEND)

    def optimizers(self, model: Learner) -> list[Optimizer]:
        """Choose what trains. All the optimisers step after each backward pass."""
        return build_optimizers(self.cfg, model)

    def loaders(self) -> list[Loader]:
        """What the steps draw from, source first."""
        return self.domains.loaders

    def batches(self, start: int) -> Iterator[Sequence[list[Input]]]:
        """For each step from `start` on, one batch from each of the `loaders`."""
        return zip(*(x.training(self.cfg.SOLVER.IMS_PER_BATCH, start) for x in self.loaders()))

    def rate(self, step: int) -> float:
        """A factor on the solver's schedule."""
        return 1.0

    def before_step(self, model: Learner, step: int) -> None:
        """Refresh the losses whose state is due: a `Term` from passes, the others from rows."""
        for name, loss in model.objective.losses.items():
            if (period := getattr(loss, "refresh_period", 0)) and step % period == 0:
                network = model.teacher if Need.TEACHER in loss.needs else None
                rows = partial(self.rows, model, name in model.objective.foreground, network)
                passes = partial(self.calibration_passes, model, "Calibration", network)
                with evaluating(model):
                    loss.refresh(passes if isinstance(loss, Term) else rows)

    def relabel(self, model: Learner, batches: Sequence[list[Input]]) -> None:
        """After `before_step`: change the step's inputs, such as their labels, in place."""

    def after_step(self, model: Learner, step: int) -> None:
        """Move the teacher."""
        model.after_step(step)

    def finish(self, model: Learner) -> dict[str, Tensor]:
        """After the last step. Returns the source statistics that the checkpoint is to carry."""
        with evaluating(model):
            if self.trains and model.batch_statistics and statistics_layers(model.exported):
                # The running averages describe augmented batches and earlier weights.
                passes = self.calibration_passes(model, "Final statistics", model.exported)
                measure_statistics(model.exported, passes, model.rois)
            for layer in layers_of(model.exported).values() if self.trains else ():
                layer.finish(partial(self.calibration_passes, model, "Calibration", model.exported))
            if self.domains.target is not None or not model.adapter.has_features:
                return {}
            if folded_layers(model.exported):  # so that the checkpoint holds real statistics
                rebase(
                    model.exported,
                    self.calibration_passes(model, "Statistics", model.exported),
                    model.rois,
                )
            adapter = model.adapter
            record = FeatureRestoration(
                adapter.num_classes(self.cfg), adapter.feature_dim(model.student)
            )
            rows = list(self.rows(model, adapter.task == "detection", model.exported, most=2048))
            record.to(model.device).fit(lambda: rows)
            return {key: value.cpu() for key, value in record.state_dict().items()}

    def selection(self, model: Learner, step: int) -> str:
        """The exported model after `step` steps, in words."""
        if step == 0:
            return "the model before training"
        role = "student" if model.exported is model.student else "EMA teacher"
        return f"the {role} after step {step} of {self.cfg.SOLVER.MAX_ITER}"

    @property
    def pass_size(self) -> int:
        """How many images a pass without gradients takes at a time."""
        parts = self.cfg.SFOD.ACCUMULATE * comm.get_world_size()
        return max(self.cfg.SOLVER.IMS_PER_BATCH // parts, 2)

    def calibration_passes(
        self,
        model: Learner,
        purpose: str,
        network: Any = None,
        loader: Loader | None = None,
    ) -> Iterator[Pass]:
        """Forward passes over `SFOD.SURVEY_IMAGES` unaugmented images, always the same ones.

        By default they are the student's passes, on the target.
        """
        loader, network = loader or self.domains.deployed, network or model.student
        images = min(self.cfg.SFOD.SURVEY_IMAGES, len(loader))
        size = self.pass_size
        for batch in track(loader.calibration_batches(images, size), purpose, -(-images // size)):
            yield model.run(network, batch)

    def rows(
        self,
        model: Learner,
        foreground: bool,
        network: Any = None,
        loader: Loader | None = None,
        most: int = 2**62,
    ) -> Iterator[Rows]:
        """The rows of the `calibration_passes`, subsampled to about `most` per batch."""
        for run in self.calibration_passes(model, "Feature statistics", network, loader):
            rows = run.rows(run.sites(run.windows, model.rois))
            yield (rows.foreground() if foreground else rows).thinned(most)

    def _fit_source(
        self, model: Learner, name: str, loss: FeatureRestoration, stored: Mapping[str, Tensor]
    ) -> None:
        if self.domains.source is not None:
            foreground = name in model.objective.foreground
            with evaluating(model):
                loss.fit(lambda: self.rows(model, foreground, loader=self.domains.source))
        elif "low" in stored and stored["low"].shape == loss.low.shape:
            loss.load_state_dict(stored)
        else:
            raise SfodError(
                f"The loss '{name}' needs histograms recorded on the source, and these weights "
                f"carry none. Source training with sfod records them, even with SOLVER.MAX_ITER 0."
            )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, then back to the mode that it was in."""
    training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(training)


def _named(cfg: CfgNode) -> tuple[str, dict[str, Any]]:
    return next(iter(enabled(cfg.SFOD.METHOD).items()), ("standard", {}))


def open_domains(cfg: CfgNode, classes: list[str]) -> Domains:
    """The data of the method that `SFOD.METHOD` names."""
    kind: Any = METHODS[_named(cfg)[0]]
    return kind.open_domains(cfg, classes)


def build_method(cfg: CfgNode, domains: Domains) -> Method:
    """The method that `SFOD.METHOD` names."""
    method = METHODS.build(*_named(cfg))
    method.cfg, method.domains = cfg, domains
    return method.to(cfg.MODEL.DEVICE)
