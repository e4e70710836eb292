"""Ranking finished models on unlabelled images."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode

from sfod.checkpoint.weights import load_model, read_weights
from sfod.data.loader import open_target
from sfod.losses import Rows, information_maximization
from sfod.losses.distributed import all_cat
from sfod.methods import Domains, Method
from sfod.methods.consensus_score import consensus_score, detect_on
from sfod.methods.default.teacher import ConsensusTeacher
from sfod.methods.teachers import OwnViews
from sfod.modeling import Learner
from sfod.modeling.build import adapter_for

_PIXELS = 256  # of a segmenter's output that stand for an image


@torch.no_grad()
def label_free_scores(cfg: CfgNode, paths: Sequence[str]) -> list[float]:
    """A figure for each model file on a sample of `SFOD.TARGET`; higher is better.

    Detectors are scored as by the guard, with the first and least trained as the teacher. Other
    models are scored by the mutual information between their inputs and predictions.
    """
    target = open_target(cfg)
    models = (load_model(cfg, read_weights(path)) for path in paths)
    if adapter_for(cfg).task != "detection":
        batches = list(target.calibration_batches(cfg.SFOD.SURVEY_IMAGES, 16))
        return [_mutual_information(model, batches) for model in models]
    method, first = Method(), load_model(cfg, read_weights(paths[0]))
    method.cfg, method.domains = cfg, Domains(None, target)
    teacher = ConsensusTeacher(first, OwnViews())
    teacher.calibrate(method, Learner(cfg, first), shares=())
    weights, labels = teacher.sample.images, teacher.sample_labels
    found = (detect_on(model, target, weights, method.pass_size) for model in models)
    return [consensus_score(own, labels, weights).mean for own in found]


def _mutual_information(model: Any, batches: Sequence[list[dict[str, Any]]]) -> float:
    logits = torch.cat([_logits(output) for batch in batches for output in model(batch)])
    return -float(information_maximization(Rows(all_cat(logits))))


def _logits(output: dict[str, Any]) -> torch.Tensor:
    if "logits" in output:
        return output["logits"][None]
    return Rows(output["sem_seg"].flatten(1).T).thinned(_PIXELS).logits
