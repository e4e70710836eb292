"""The base of sfod's meta-architectures: a user's model, with what training it needs."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _IncompatibleKeys

from sfod.config import recipe_value, with_recipe
from sfod.data.loader import Input, image_format
from sfod.errors import SfodError
from sfod.losses.needs import Need
from sfod.modeling.adapters import DetectorPass, Pass, Passes
from sfod.modeling.adapters.parts import backbone_of, device_of
from sfod.modeling.adapters.rcnn import dense_heads
from sfod.modeling.build import adapter_for, build_plain, load_strictly
from sfod.modeling.fast import accelerate
from sfod.modeling.fast.precision import autocast
from sfod.modeling.layers import attach, layers_of
from sfod.modeling.meta_arch.foreign_trainer import ForeignTrainerSupport
from sfod.modeling.meta_arch.head_distillation import HeadDistillation
from sfod.modeling.meta_arch.objective import Objective
from sfod.modeling.meta_arch.step import Step
from sfod.modeling.meta_arch.view_pipeline import Views
from sfod.modeling.norms.batch_norm import statistics_layers, thaw
from sfod.registry import DISCRIMINATORS, LABELERS, LAYERS, enabled

TARGET_ADVICE = (
    "Name unlabelled images in SFOD.TARGET, and under your own trainer take the batches from "
    "sfod.build_train_loader(cfg)."
)

_TASKS = {
    Need.DETECTOR: ("detection",),
    Need.SEGMENTER: ("segmentation",),
    Need.DENSE_PREDICTOR: ("detection", "segmentation"),
}


@META_ARCH_REGISTRY.register()
class Learner(nn.Module):
    """Any model with an adapter, trained by its own losses on labelled inputs and by
    `SFOD.LOSSES` on the others. In evaluation mode it predicts as the model it would export.

    Args:
        student: the plain model, built and loaded by sfod's trainer. Without it, as under
            detectron2's `build_model`, the learner builds one and works under any trainer.

    Attributes:
        needs: what the losses need, each with the name of one loss that needs it.
        taught: whether a step's rows come with the teacher's predictions.
        start: the weights that the teacher started from, if `SFOD.START_FRACTION` needs them.
        progress: the fraction of the run's steps that is done.
        autocast: makes a context with the precision of `SFOD.PRECISION`.
    """

    default_recipe: ClassVar[str] = ""  # gives the components where the config names no loss

    def __init__(self, cfg: CfgNode, student: nn.Module | None = None) -> None:
        super().__init__()
        cfg = with_recipe(cfg) if student is None else cfg
        sfod = cfg.SFOD
        self.adapter: type[Pass] = adapter_for(cfg)
        self.student: Any = build_plain(cfg) if student is None else student
        self._check_subclass()
        self._check_preparation(cfg)
        named = enabled(sfod.LAYERS)
        attach(cfg, self.student, named)
        layers = layers_of(self.student)
        self.layers = [layers[name] for name in named]
        training_only = tuple(f"sfod_layers.{name}." for name, x in layers.items() if not x.stays)
        self.plain_keys = [
            key for key in self.student.state_dict() if not key.startswith(training_only)
        ]
        self.progress = 0.0
        self.autocast = partial(autocast, cfg)
        self.rois = sfod.ROIS or cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE
        self.committee_size = sfod.COMMITTEE_SIZE
        self.batch_statistics = sfod.NORM.BATCH_STATISTICS
        if sfod.SCOPE == "norm":
            thaw(self.student)

        channels, batch_size = image_format(cfg), cfg.SOLVER.IMS_PER_BATCH
        self.views = Views(enabled(sfod.VIEWS), channels, batch_size)
        self.committee_views = Views(enabled(sfod.COMMITTEE_VIEWS), channels, batch_size)
        self.objective = Objective(
            enabled(sfod.LOSSES),
            {name: (layers[name], given.get("weight", 1.0)) for name, given in named.items()},
            self.adapter.task == "detection",
            self.adapter.num_classes(cfg),
            self.adapter.has_features,
            feature_dim=self.adapter.feature_dim(self.student) if self.adapter.has_features else 0,
            student=self.student,
            domains=max(len(cfg.DATASETS.TRAIN), 1),
        )
        self.needs = self.objective.needs
        for need, tasks in _TASKS.items():
            if need in self.needs and self.adapter.task not in tasks:
                raise SfodError(f"The loss '{self.needs[need]}' is for {' and '.join(tasks)} only.")
        self.labeler = None
        if Need.LABELER in self.needs:
            name, arguments = _only(enabled(sfod.LABELER), "threshold")
            if arguments.get("ignore_above", 1) < 1 and not self.adapter.has_features:
                raise SfodError("This detector's losses cannot ignore a box: unset `ignore_above`.")
            weight = self.adapter.background_weight(self.student)
            self.labeler = LABELERS.build(name, arguments, background_weight=weight)
        self._build_discriminators(
            enabled(sfod.IMAGE_DISCRIMINATOR), enabled(sfod.INSTANCE_DISCRIMINATOR)
        )
        self.fast_kernels = sfod.FAST_KERNELS
        if self.fast_kernels:
            accelerate(self.image_discriminators)

        self.ema, self.ema_period = sfod.EMA, sfod.EMA_PERIOD
        self._labels_only = not self.objective.losses or (cfg.DATASETS.TRAIN and not sfod.TARGET)
        self.teacher: Any = None
        if self.ema > 0 or self.labeler is not None:
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)
            if self.exported is self.student:  # tells readers of a checkpoint which to take
                self.register_buffer("exports_student", torch.tensor(True))
        self.start_fraction, self.start = sfod.START_FRACTION, None
        if self.start_fraction > 0 and self.exported is self.teacher:
            self.start = copy.deepcopy(self.teacher)
        self.taught = Need.TEACHER in self.needs or (self.teacher is not None and bool(sfod.TARGET))
        self.head_distillation: HeadDistillation | None = None
        if not cfg.DATASETS.TRAIN:
            self.hold_unsupervised_heads()
        self.foreign_trainer = ForeignTrainerSupport(self, cfg) if student is None else None
        self.train()

    def hold_unsupervised_heads(self) -> None:
        """Hold the mask and keypoint heads, for which sfod has no labels, to their present
        answers. That needs trained weights."""
        if self.head_distillation is None and dense_heads(self.student):
            self.head_distillation = HeadDistillation(self.student)

    def prepare(self, passes: Passes) -> None:
        """Before the first step, once the norm statistics are set. `passes` show sample images."""
        self.reset_head_targets()
        for views in (self.views, self.committee_views):
            views.prepare(lambda: (image for run in passes() for image in run.images))

    def reset_head_targets(self) -> None:
        """Hold those heads to the student's answers as they are now."""
        if self.head_distillation is not None:
            self.head_distillation.start.load_state_dict(self.student.state_dict())

    def _check_subclass(self) -> None:
        """sfod's adapters call a model's parts, and would bypass what a subclass does around them.
        A detector's further losses are the exception: see `DetectorPass.custom_losses`."""
        model = type(self.student)
        bypassed = ["preprocess_image"] + ([] if self.adapter.task == "detection" else ["forward"])
        for name in bypassed if self.adapter.__module__.startswith("sfod.") else ():
            home = getattr(getattr(model, name, None), "__module__", "sfod")
            if home.split(".")[0] not in ("sfod", "detectron2"):
                raise SfodError(
                    f"sfod cannot train {model.__name__} with {self.adapter.__name__}, which would "
                    f"bypass its {name}. Register a subclass of that adapter that does the same."
                )

    def _check_preparation(self, cfg: CfgNode) -> None:
        """The model must carry the layers that the recipe's source-time training leaves in it."""
        recipe = cfg.SFOD.PREPARATION
        for name in enabled(recipe_value(recipe, cfg, "SFOD.LAYERS") or {}):
            if getattr(LAYERS[name], "stays", True) and name not in layers_of(self.student):
                raise SfodError(
                    f"The method '{cfg.SFOD.RECIPE}' needs a model with the layer '{name}'. Train "
                    f"one on the source first, with SFOD.RECIPE {recipe}."
                )

    def _build_discriminators(self, image: Mapping[str, Any], instance: Mapping[str, Any]) -> None:
        self.image_discriminators = nn.ModuleDict()
        self.instance_discriminators = nn.ModuleList()
        self.strides: dict[str, int] = {}
        if not (issubclass(self.adapter, DetectorPass) and self.adapter.has_features):
            return
        shapes = backbone_of(self.student).output_shape()
        self.strides = {name: shapes[name].stride for name in self.adapter.levels(self.student)}
        if Need.IMAGE_DISCRIMINATOR in self.needs:
            for level in self.strides:
                self.image_discriminators[level] = DISCRIMINATORS.build(
                    *_only(image, "pointwise"), channels=shapes[level].channels
                )
        if Need.INSTANCE_DISCRIMINATOR in self.needs:
            name, arguments = _only(instance, "mlp")
            channels = self.adapter.feature_dim(self.student)
            # A pyramid's top level only proposes; its RoIs are pooled from the ones below.
            count = 1 if arguments.pop("shared", False) else max(len(self.strides) - 1, 1)
            for _ in range(count):
                discriminator = DISCRIMINATORS.build(name, arguments, channels=channels)
                self.instance_discriminators.append(discriminator)

    @property
    def device(self) -> torch.device:
        return device_of(self.student)

    @property
    def exported(self) -> Any:
        """The plain model that is scored and saved: the teacher if it follows the student."""
        return self.teacher if 0 < self.ema < 1 else self.student

    @property
    def couples_images(self) -> bool:
        """Whether the student's output on one image may depend on the others of its batch. Such a
        pass may also change the student's buffers."""
        return self.batch_statistics or bool(layers_of(self.student))

    def plain_layers(self) -> dict[str, dict[str, Any]]:
        """The arguments of the layers that stay in the exported model."""
        return {name: x.arguments for name, x in layers_of(self.exported).items() if x.stays}

    def plain_state(self) -> dict[str, Tensor]:
        """The exported model's weights, under the keys of the source model and `plain_layers`."""
        state = self.exported.state_dict()
        return {key: state[key].detach().cpu().contiguous().clone() for key in self.plain_keys}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Load its own state or, always strictly, a plain model's into student and teacher."""
        if any(key.startswith("student.") for key in state_dict):
            incompatible = super().load_state_dict(state_dict, strict, assign)
            if not any(key.startswith("teacher.") for key in state_dict):
                self.reset_teacher()
            elif self.start is not None and not any(key.startswith("start.") for key in state_dict):
                self.start.load_state_dict(self.teacher.state_dict())
            return incompatible
        load_strictly(self.student, state_dict, "The checkpoint")
        self.reset_teacher()
        self.reset_head_targets()
        return _IncompatibleKeys([], [])

    def reset_teacher(self) -> None:
        """Make the teacher a copy of the student, and let it start from there."""
        for model in (self.teacher, self.start):
            if model is not None:
                model.load_state_dict(self.student.state_dict())

    def after_step(self, step: int) -> None:
        """Move the teacher, once every `SFOD.EMA_PERIOD` steps. When training on labels alone, it
        first follows closely: ema = min(SFOD.EMA, (step + 1) / (step + 10))."""
        if (step + 1) % self.ema_period == 0 and self.ema < 1:
            ramp = (step + 1) / (step + 10) if self._labels_only else 1
            self.update_teacher(min(self.ema, ramp))

    @torch.no_grad()
    def update_teacher(self, ema: float) -> None:
        """teacher <- ema · teacher + (1 - ema) · goal, norm statistics included.

        The goal is the student or, with a = `SFOD.START_FRACTION`, a · start + (1 - a) · student.
        """
        if self.teacher is not None and ema < 1:
            goal = _averaged_tensors(self.student)
            if self.start is not None:
                start = _averaged_tensors(self.start)
                goal = list(torch._foreach_lerp(goal, start, self.start_fraction))
            torch._foreach_lerp_(_averaged_tensors(self.teacher), goal, 1 - ema)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.teacher is not None:
            self.teacher.eval()
        live = set(statistics_layers(self.student).values()) if self.batch_statistics else set()
        for layer in self.student.modules():
            if isinstance(layer, _BatchNorm) and layer not in live:
                layer.eval()
        return self

    def run(self, model: nn.Module, inputs: Sequence[Input], views: Views | None = None) -> Pass:
        """A pass of the student or teacher over `inputs`, or over their views."""
        images = [record["image"].to(self.device, non_blocking=True) for record in inputs]
        fixed = [record["detections"] for record in inputs if "detections" in record]
        viewed, windows = views(images, fixed) if views else (images, None)
        return self.adapter(model, viewed, windows, [record.get("domain", -1) for record in inputs])

    def check_batch(self, step: Step) -> None:
        """Refuse a batch that lacks a domain, and so would silently teach nothing."""

    def forward(self, batched_inputs: Sequence[Input]) -> Any:
        if not self.training:
            return self.exported(batched_inputs)
        step, losses = Step(self, batched_inputs), {}
        self.check_batch(step)
        if self.foreign_trainer is not None:
            losses = self.foreign_trainer.before_step(self, step)
        aligns_with_source = Need.REFERENCE in self.needs and step.labeled
        if aligns_with_source and self.fast_kernels and not self.couples_images:
            step.run_domains_together()
        if step.labeled and Need.OWN_SUPERVISION not in self.needs:
            key = self.adapter.label_key
            losses |= step.source.supervised([record[key] for record in step.labeled])
        elif Need.SOURCE in self.needs and not step.labeled:
            raise SfodError(f"The loss '{self.needs[Need.SOURCE]}' needs labelled source images.")
        losses |= self.objective(step)
        if self.head_distillation is not None:
            losses |= self.head_distillation(step)
        return losses


def _averaged_tensors(model: nn.Module) -> list[Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]


def _only(components: Mapping[str, Any], default: str) -> tuple[str, dict[str, Any]]:
    name = next(iter(components), default)
    return name, dict(components.get(name, {}))
