"""The default recipe's first step: norm statistics, moved only as far as they help."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sfod.methods.agreement import mirror_agreement
from sfod.modeling.adapters import Passes
from sfod.modeling.consensus import Sample
from sfod.modeling.norms import folded_layers, measure_statistics, rebase, statistics_layers

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
_PATCH_ROWS = 24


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


def dehaze(image: Tensor) -> Tensor:
    """An image [3, H, W] without its haze, by the dark channel prior (He et al., CVPR 2009).

    Haze mixes in the light of the sky. A clear patch has a nearly black channel somewhere, so its
    darkest value is the haze's share. Patches are smoothed, where the paper uses soft matting.
    """
    size = image.shape[1:]
    grid = (_PATCH_ROWS, max(round(_PATCH_ROWS * size[1] / size[0]), 1))
    sky = F.adaptive_avg_pool2d(image, grid).amax(dim=(1, 2), keepdim=True).clamp(min=1)
    darkest = -F.adaptive_max_pool2d(-(image / sky).amin(dim=0, keepdim=True), grid)
    smooth = F.avg_pool2d(darkest, 3, 1, 1, count_include_pad=False)
    haze = F.interpolate(smooth[None], size, mode="bilinear")[0]
    return (sky + (image - sky) / (1 - 0.95 * haze).clamp(min=0.1)).clamp(0, 255)


def _restorations(model: Any, sample: Passes, rois: int, gains: Sequence[float]) -> Iterator[str]:
    """Folded layers hold no statistics. Restored target images stand in for the source, and each
    layer is then made to answer the real images as it answers those."""
    source = copy_state(model)

    def stretch(gain: float, image: Tensor) -> Tensor:
        return gain * (image - image.mean(dim=(1, 2), keepdim=True)) + model.pixel_mean

    remedies: dict[str, Callable[[Tensor], Tensor]] = {
        **{f"{gain:g} times less contrast": partial(stretch, gain) for gain in gains},
        "haze": dehaze,
    }
    for fault, restore in remedies.items():
        model.load_state_dict(source)
        restored = (type(run)(model, [restore(x.float()) for x in run.images]) for run in sample())
        rebase(model, restored, rois)
        measure_statistics(model, sample(), rois)
        yield f"norms that make up for {fault}"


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
        # Later forms change more, and that must be worth one sure box.
        if (score := agreement(seen := Sample(own.runs), form)) > best + 1:
            best, chosen, state = score, (form, seen), copy_state(model)
    model.load_state_dict(state)
    return chosen
