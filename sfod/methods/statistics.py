"""The default recipe's first step: norm statistics, moved only as far as they help."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sfod.methods.agreement import mirror_agreement
from sfod.modeling.adapters import Pass, Passes
from sfod.modeling.consensus import Sample
from sfod.modeling.norms import folded_layers, measure_statistics, rebase, statistics_layers

logger = logging.getLogger(__name__)

State = dict[str, Tensor]


def copy_state(network: Any) -> State:
    """A network's weights, on the CPU."""
    return {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}


def _blends(model: Any, survey: Passes, rois: int, shares: Sequence[float]) -> Iterator[str]:
    """Target statistics undo fog, but can hurt where the scenes themselves differ, as at night,
    and they wreck FrozenBN layers that hold ImageNet's."""
    source = copy_state(model)
    measure_statistics(model, survey(), rois)
    target = copy_state(model)
    for share in shares:
        moved = {k: v.lerp(target[k], share) for k, v in source.items() if ".running_" in k}
        model.load_state_dict(source | moved)
        yield f"norm statistics that are {share:.0%} the target's"


def _restorations(model: Any, sample: Passes, rois: int, gains: Sequence[float]) -> Iterator[str]:
    """Folded layers hold no statistics. Target images with their contrast restored stand in for
    the source, and each layer is then made to answer the real images as it answers those."""
    source = copy_state(model)

    def restored(run: Pass, gain: float) -> Pass:
        centred = (x - x.float().mean(dim=(1, 2), keepdim=True) for x in run.images)
        return type(run)(model, [gain * x + model.pixel_mean for x in centred])

    for gain in gains:
        model.load_state_dict(source)
        rebase(model, (restored(run, gain) for run in sample()), rois)
        measure_statistics(model, sample(), rois)
        yield f"norms that make up for {gain:g} times less contrast"


@torch.no_grad()
def choose_statistics(
    model: Any,
    survey: Passes,
    sample: Passes,
    rois: int,
    shares: Sequence[float],
    gains: Sequence[float],
) -> tuple[str, Sample]:
    """Leave `model` in the form whose detections on `sample` agree best with their mirror images.

    Returns that form in words, or nothing if it is the model as it came; and those detections.
    """

    def agreement(seen: Sample, form: str) -> float:
        score = mirror_agreement(seen.detect(), seen.detect(mirror=True))
        logger.info("Agreement is %.1f with %s.", score, form)
        return score

    own = Sample(sample())
    if statistics_layers(model):
        forms = _blends(model, survey, rois, shares)
    elif folded_layers(model):
        forms = _restorations(model, sample, rois, gains)
    else:
        return "", own
    best = max(agreement(own, "the source model"), 0)
    chosen, state = ("", own), copy_state(model)
    for form in forms:
        # Each form goes further than the last, and that must be worth one sure box.
        if (score := agreement(seen := Sample(own.runs), form)) > best + 1:
            best, chosen, state = score, (form, seen), copy_state(model)
    model.load_state_dict(state)
    return chosen
