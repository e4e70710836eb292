"""Refusing settings that are out of range or mistyped, or that a run would not obey."""

import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from sfod import registry
from sfod.config.merge import given_keys, lookup
from sfod.config.yaml_files import Settings
from sfod.errors import SfodError, some
from sfod.losses.needs import Need
from sfod.registry import enabled

logger = logging.getLogger(__name__)

SCORE_THRESHOLDS = ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "MODEL.RETINANET.SCORE_THRESH_TEST")
MIN_SCORE = 0.05  # of the detections that AP and pseudo-labels are computed from

_RANGES = {
    "SOLVER.IMS_PER_BATCH": (1, None),
    "SOLVER.MAX_ITER": (0, None),
    "SOLVER.BASE_LR": (0, None),
    "SOLVER.BIAS_LR_FACTOR": (0, None),
    "SOLVER.WARMUP_FACTOR": (0, 1),
    "SOLVER.CHECKPOINT_PERIOD": (1, None),
    "TEST.EVAL_PERIOD": (0, None),
    "SFOD.EPOCHS": (0, None),
    "SFOD.OPERATING_THRESHOLD": (MIN_SCORE, 1),
    **{f"SFOD.LR_FACTORS.{x}": (0, None) for x in ("stem", "res2", "res3", "res4", "res5")},
    "SFOD.EMA": (0, 1),
    "SFOD.EMA_PERIOD": (1, None),
    "SFOD.START_FRACTION": (0, 1),
    "SFOD.NORM.BLEND": (0, 1),
    "SFOD.SURVEY_IMAGES": (1, None),
    "SFOD.ACCUMULATE": (1, None),
    "SFOD.COMMITTEE_SIZE": (1, None),
    "SFOD.ROIS": (0, None),
    "SFOD.KEEP_PERIOD": (0, None),
    "SFOD.ONLINE_STEPS": (0, None),
}
_CHOICES = {
    "SFOD.SCOPE": ("all", "backbone", "norm", "none"),
    "SFOD.DATA": ("", "source", "both"),
    "SFOD.OPTIMIZER": ("sgd", "adamw"),
    "SFOD.PRECISION": ("auto", "float32", "bfloat16", "float16"),
    "SOLVER.LR_SCHEDULER_NAME": ("WarmupMultiStepLR", "WarmupCosineLR"),
    "SOLVER.WARMUP_METHOD": ("linear", "constant"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm"),
    "INPUT.FORMAT": ("RGB", "BGR", "L"),
    "INPUT.RANDOM_FLIP": ("horizontal", "vertical", "none"),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": ("choice", "range"),
}
_REGISTRIES = {
    "LOSSES": registry.LOSSES,
    "VIEWS": registry.VIEWS,
    "COMMITTEE_VIEWS": registry.VIEWS,
    "LAYERS": registry.LAYERS,
    "LABELER": registry.LABELERS,
    "IMAGE_DISCRIMINATOR": registry.DISCRIMINATORS,
    "INSTANCE_DISCRIMINATOR": registry.DISCRIMINATORS,
    "METHOD": registry.METHODS,
    "TEACHERS": registry.TEACHERS,
    "HOOKS": registry.HOOKS,
    "BACKBONES": registry.BACKBONES,
    "DATASETS": registry.DATASETS,
}

# The keys and sections that sfod reads. Listing these, and not the others, also covers the keys
# that later versions of detectron2 add.
_SOLVER_KEYS = """BASE_LR BIAS_LR_FACTOR CHECKPOINT_PERIOD CLIP_GRADIENTS GAMMA IMS_PER_BATCH
    LR_SCHEDULER_NAME MAX_ITER MOMENTUM NESTEROV STEPS WARMUP_FACTOR WARMUP_ITERS WARMUP_METHOD
    WEIGHT_DECAY WEIGHT_DECAY_BIAS WEIGHT_DECAY_NORM"""
_OTHER_KEYS = """MODEL SFOD VERSION SEED OUTPUT_DIR CUDNN_BENCHMARK DATASETS.TRAIN DATASETS.TEST
    DATALOADER.NUM_WORKERS TEST.DETECTIONS_PER_IMAGE TEST.EVAL_PERIOD INPUT.FORMAT
    INPUT.MIN_SIZE_TEST INPUT.MAX_SIZE_TEST INPUT.MIN_SIZE_TRAIN INPUT.MAX_SIZE_TRAIN
    INPUT.MIN_SIZE_TRAIN_SAMPLING INPUT.RANDOM_FLIP"""
_SUPPORTED = [*(f"SOLVER.{key}" for key in _SOLVER_KEYS.split()), *_OTHER_KEYS.split()]
# Unsupported keys for which sfod's behaviour differs from detectron2's default.
_AS_IF = {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False, "DATALOADER.ASPECT_RATIO_GROUPING": False}
_ADVICE = {
    "SOLVER.AMP": "SFOD.PRECISION sets the precision.",
    "SOLVER.REFERENCE_WORLD_SIZE": "The schedule follows SOLVER.IMS_PER_BATCH by itself.",
    "TEST.PRECISE_BN": "Training measures the norm statistics again on SFOD.SURVEY_IMAGES images.",
    "INPUT.CROP": "SFOD.VIEWS.crop crops the training images.",
}

# What only the training steps read.
TRAINING_KEYS = (
    *(f"SOLVER.{key}" for key in _SOLVER_KEYS.split() if key not in ("MAX_ITER", "IMS_PER_BATCH")),
    *(f"SFOD.{key}" for key in ("EMA", "VIEWS", "LABELER", "OPTIMIZER", "SCOPE", "FROZEN")),
    *("SFOD.EPOCHS", "SFOD.LR_FACTORS", "SFOD.START_FRACTION"),
)

# All that a command reads if it only runs a model.
_INFERENCE_KEYS = """MODEL VERSION SEED OUTPUT_DIR CUDNN_BENCHMARK DATASETS.TEST DATALOADER
    TEST.DETECTIONS_PER_IMAGE INPUT.FORMAT INPUT.MIN_SIZE_TEST INPUT.MAX_SIZE_TEST SFOD.DETECTOR
    SFOD.CLASSES SFOD.CLASS_MAP SFOD.IMPORTS SFOD.PIXEL_RANGE SFOD.LAYERS SFOD.BACKBONES
    SFOD.DATASETS SFOD.CLASSIFIER SFOD.MODEL SFOD.FAST_KERNELS"""
_OFFLINE_KEYS = """SOLVER.MAX_ITER SOLVER.LR_SCHEDULER_NAME SOLVER.STEPS SOLVER.WARMUP_ITERS
    SOLVER.CHECKPOINT_PERIOD SFOD.ACCUMULATE SFOD.TARGET SFOD.KEEP_PERIOD SFOD.GUARD SFOD.EPOCHS
    SFOD.SURVEY_IMAGES SFOD.HOOKS SFOD.TEACHERS SFOD.LABELLED_TARGET DATASETS.TRAIN
    TEST.EVAL_PERIOD"""


def within(key: str, sections: Sequence[str]) -> bool:
    """Whether a dotted key is one of `sections`, or lies under one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def check_values(cfg: CfgNode) -> None:
    """Refuse values that are out of range, and components that are not registered."""
    for key, (low, high) in _RANGES.items():
        value = lookup(cfg, key)
        if not (value >= low and (high is None or value <= high)):
            allowed = f"at least {low}" if high is None else f"between {low} and {high}"
            raise SfodError(f"{key} must be {allowed}, not {value}.")
    for key, choices in _CHOICES.items():
        if lookup(cfg, key) not in choices:
            allowed = " or ".join(choice or "empty" for choice in choices)
            raise SfodError(f"{key} must be {allowed}, not '{lookup(cfg, key)}'.")
    channels = len(cfg.MODEL.PIXEL_MEAN)
    if channels not in (1, 3) or (cfg.INPUT.FORMAT == "L" and channels != 1):
        raise SfodError(
            f"MODEL.PIXEL_MEAN has {channels} values and INPUT.FORMAT is {cfg.INPUT.FORMAT}. sfod "
            f"takes models with one channel, or with three in RGB or BGR."
        )
    span = cfg.SFOD.PIXEL_RANGE
    numbers = all(isinstance(value, int | float) for value in span)
    if span and not (numbers and len(span) == 2 and span[0] < span[1]):
        raise SfodError(f"SFOD.PIXEL_RANGE must be [black, white] with black < white, not {span}.")
    for slot, components in _REGISTRIES.items():
        for name in cfg.SFOD[slot]:
            components[name]  # raises if it is unknown, even where `null` switches it off


def check_foreign_keys(settings: Mapping[str, Any], defaults: CfgNode, used: Sequence[str]) -> None:
    """Name the keys of a user's model config that detectron2 lacks, in the `used` sections.

    They usually belong to another project. A near miss of a real key is an error.
    """

    def foreign(settings: Mapping[str, Any], node: CfgNode, prefix: str) -> Iterator[str]:
        for key, value in settings.items():
            if key in node:
                nested = isinstance(value, dict) and isinstance(node[key], CfgNode)
                if nested and not node[key].is_new_allowed():
                    yield from foreign(value, node[key], f"{prefix}{key}.")
                continue
            name = str(key).upper()
            missing = [x for x in node if x not in settings and abs(len(x) - len(name)) <= 1]
            meant = difflib.get_close_matches(name, missing, n=1, cutoff=0.8)
            for real in (prefix + x for x in meant):
                if within(real, used) or any(within(section, [real]) for section in used):
                    raise SfodError(f"Unknown config key {prefix}{key}. Did you mean {real}?")
            if within(prefix + name, used):
                yield f"{prefix}{key}"

    if names := list(foreign(settings, defaults, "")):
        logger.warning("Ignoring config keys that detectron2 does not have: %s.", some(names, 12))


def check_supported(
    cfg: CfgNode, defaults: CfgNode, files: Sequence[Settings], overrides: Sequence[Settings]
) -> None:
    """Refuse the keys given for this run that sfod never reads, unless they ask for what it does.

    A dumped config lists every key, so in `files` detectron2's default passes too.
    """
    typed = given_keys(overrides)
    for key in given_keys([*files, *overrides]):
        if within(key, _SUPPORTED) and key != "MODEL.LOAD_PROPOSALS":
            continue
        value, default = lookup(cfg, key), lookup(defaults, key)
        if value != _AS_IF.get(key, default) and (key in typed or value != default):
            advice = next((text for section, text in _ADVICE.items() if within(key, [section])), "")
            raise SfodError(f"sfod does not support {key} {value}. {advice}".strip())


def refuse(overrides: Sequence[Settings], sections: Sequence[str], reason: str) -> None:
    """Refuse any key on the command line that lies within `sections`."""
    for key in given_keys(overrides):
        if within(key, sections):
            raise SfodError(f"{key} would have no effect: {reason}.")


def allow_only(overrides: Sequence[Settings], sections: Sequence[str], reason: str) -> None:
    """Refuse any key on the command line that lies outside `sections`."""
    refuse(overrides, [key for key in given_keys(overrides) if not within(key, sections)], reason)


def check_named_model(cfg: CfgNode, overrides: Sequence[Settings]) -> None:
    """The model that `SFOD.MODEL` names is not built from detectron2's keys."""
    threshold = SCORE_THRESHOLDS[1 if cfg.SFOD.DETECTOR == "RetinaNet" else 0]
    read = ["MODEL.DEVICE", "MODEL.WEIGHTS", threshold]
    keys = [key for key in given_keys(overrides) if within(key, ["MODEL"]) and key not in read]
    if cfg.SFOD.DETECTOR in ("HuggingFaceDetector", "TorchvisionDetector"):
        keys.append("INPUT.FORMAT")
    refuse(overrides, keys, f"the model is that of {cfg.SFOD.MODEL}")


def check_inference_only(overrides: Sequence[Settings], scores: bool = True) -> None:
    """For a command that runs a model, and perhaps `scores` it, but trains nothing."""
    allow_only(overrides, _INFERENCE_KEYS.split(), "this command trains nothing")
    if not scores:
        refuse(overrides, ["DATASETS", "SFOD.CLASS_MAP"], "this command reads no labels")


def check_labelling_only(overrides: Sequence[Settings]) -> None:
    """For a command that labels images as the default method does, but trains nothing."""
    refuse(overrides, ["DATASETS", "SFOD.CLASS_MAP"], "this command reads no labels")
    keys = [*_INFERENCE_KEYS.split(), "SFOD.TARGET", "SFOD.TEACHERS", "SFOD.SURVEY_IMAGES"]
    allow_only(
        overrides, [*keys, "SFOD.NORM.BLEND", "SFOD.PRECISION"], "this command trains nothing"
    )
    refuse(overrides, ["SFOD.TEACHERS.ema"], "this command trains nothing")


def check_online(cfg: CfgNode, overrides: Sequence[Settings]) -> None:
    """For online adaptation, which has no schedule, no guard and no data but its stream."""
    refuse(overrides, _OFFLINE_KEYS.split(), "online adaptation takes one step on each batch")
    check_effective(cfg, overrides, online=True)


def check_effective(cfg: CfgNode, overrides: Sequence[Settings], online: bool = False) -> None:
    """Refuse a key on the command line that this run's other settings leave without effect."""
    if not online:
        refuse(overrides, ["SFOD.ONLINE_STEPS"], "it is for `sfod evaluate --online`")
    reasons = dict(_without_effect(cfg))
    for key in given_keys(overrides):
        for sections, reason in reasons.items():
            if within(key, sections) and lookup(cfg, key) is not None:
                raise SfodError(f"{key} would have no effect: {reason}.")


def _without_effect(cfg: CfgNode) -> Iterator[tuple[tuple[str, ...], str]]:
    solver, sfod = cfg.SOLVER, cfg.SFOD
    components = [registry.LOSSES[name] for name in enabled(sfod.LOSSES)]
    components += [registry.LAYERS[name] for name in enabled(sfod.LAYERS)]
    needs = {need for component in components for need in getattr(component, "needs", ())}
    for need, keys in {
        Need.LABELER: ("SFOD.LABELER",),
        Need.COMMITTEE: ("SFOD.COMMITTEE_VIEWS", "SFOD.COMMITTEE_SIZE"),
        Need.IMAGE_DISCRIMINATOR: ("SFOD.IMAGE_DISCRIMINATOR",),
        Need.INSTANCE_DISCRIMINATOR: ("SFOD.INSTANCE_DISCRIMINATOR",),
    }.items():
        if components and need not in needs:
            yield keys, "none of this method's losses uses it"
    if sfod.NORM.BLEND > 0 and not components and not cfg.DATASETS.TRAIN:
        yield TRAINING_KEYS, "this method trains nothing"
    if sfod.OPTIMIZER != "sgd":
        yield ("SOLVER.MOMENTUM", "SOLVER.NESTEROV"), f"SFOD.OPTIMIZER is {sfod.OPTIMIZER}"
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR" and solver.STEPS:
        yield ("SOLVER.STEPS",), "SOLVER.LR_SCHEDULER_NAME is WarmupCosineLR"
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR" or not solver.STEPS:
        yield ("SOLVER.GAMMA",), "it needs WarmupMultiStepLR and SOLVER.STEPS"
    if not solver.WARMUP_ITERS:
        yield ("SOLVER.WARMUP_FACTOR", "SOLVER.WARMUP_METHOD"), "SOLVER.WARMUP_ITERS is 0"
    if not solver.CLIP_GRADIENTS.ENABLED:
        keys = tuple(f"SOLVER.CLIP_GRADIENTS.{x}" for x in ("CLIP_TYPE", "CLIP_VALUE", "NORM_TYPE"))
        yield keys, "SOLVER.CLIP_GRADIENTS.ENABLED is False"
    if not 0 < sfod.EMA < 1:
        keys = ("SFOD.EMA_PERIOD", "SFOD.START_FRACTION", "SFOD.TEACHERS.ema")
        yield keys, f"SFOD.EMA is {sfod.EMA:g}"
    if sfod.NORM.BLEND > 0 and not sfod.TARGET:
        yield ("SFOD.NORM.BLEND",), "SFOD.TARGET is empty"
    methods = enabled(sfod.METHOD)
    guardable = "consensus" not in methods and ("guarded" in methods or not cfg.DATASETS.TRAIN)
    task = getattr(registry.ADAPTERS[sfod.DETECTOR], "task", None)
    if not getattr(registry.ADAPTERS[sfod.DETECTOR], "has_features", True):
        yield ("SFOD.ROIS",), "this kind of detector gives no RoI features"
    if sfod.GUARD and not (guardable and task == "detection"):
        yield ("SFOD.GUARD",), "only source-free runs on a detector are guarded, except `consensus`"
    if not cfg.DATASETS.TRAIN and not cfg.DATASETS.TEST:
        yield ("SFOD.CLASS_MAP",), "this run reads no labels"
    if not cfg.DATASETS.TRAIN:
        yield ("SFOD.LABELLED_TARGET",), "DATASETS.TRAIN is empty"
    if cfg.TEST.EVAL_PERIOD and not cfg.DATASETS.TEST:
        yield ("TEST.EVAL_PERIOD",), "there is no labelled data set to score on"
