"""Stage 2: norm statistics, moved towards the target's only as far as that helps."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfod.methods.default.agreement import FlipConsistency
from sfod.modeling.adapters import Passes
from sfod.modeling.adapters.parts import mean_pixel
from sfod.modeling.norms.batch_norm import (
    frozen_layers,
    measure_statistics,
    rebase,
    statistics_layers,
)

State = dict[str, Tensor]

_PATCH_ROWS = 24
_MAX_GROWTH = 2.5  # in confident boxes; a real shift gives up to 2, and empty scenes 3 to 25
_RATIO_TOLERANCE = 0.03  # about twice the ratio's noise on 32 real images
_MARGIN = 2  # confident boxes; where objects are rare, chance alone gives one
_SOUND_RATIO = 0.93  # the flip consistency of a detector that works


class Consistencies(NamedTuple):
    """A model's flip consistency on the whole validation sample, and on those of its images in
    which the source model finds an object."""

    overall: FlipConsistency
    occupied: FlipConsistency


Measure = Callable[[str], Consistencies]  # of the model as it is now, given a description of it
Candidate = tuple[str, FlipConsistency, State]


def copy_state(network: Any) -> State:
    """A network's weights, on the CPU."""
    return {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}


def invents_boxes(candidate: FlipConsistency, baseline: FlipConsistency) -> bool:
    """Whether a candidate adds boxes that a more cautious model gives no reason to believe.

    Where objects are rare, target statistics amplify the background until it looks like objects.
    Such boxes are many, and less consistent than real ones. With growth = total / baseline.total:

        growth > 2.5,  or  growth > 1.1 and ratio < baseline.ratio - 0.03
    """
    growth = candidate.total / max(baseline.total, 1e-9)
    less_consistent = candidate.ratio < baseline.ratio - _RATIO_TOLERANCE
    return growth > _MAX_GROWTH or (growth > 1.1 and less_consistent)


def fills_only_empty_images(candidate: Consistencies, source: Consistencies) -> bool:
    """Whether a candidate's new boxes lie where the source model saw nothing.

    A domain shift also hides objects in the images where the source model finds some. So a real
    gain shows there too: growth on those images ≥ min(1.5, √(growth on all images)).
    """
    growth = candidate.overall.total / max(source.overall.total, 1e-9)
    needed = min(1.5, math.sqrt(growth)) * source.occupied.total
    return growth > 1.1 and candidate.occupied.total < needed


def _blend(source: State, target: State, share: float, prefix: str = "") -> State:
    """`source`, with the statistics under `prefix` moved a `share` of the way to `target`'s."""
    keys = (key for key in source if ".running_" in key and key.startswith(prefix))
    return source | {key: source[key].lerp(target[key], share) for key in keys}


def _blends(
    model: Any, measure: Measure, passes: Passes, rois: int, shares: Sequence[float]
) -> Iterator[Candidate]:
    """Blends of the source's and the target's statistics.

    Target statistics undo fog, but can hurt where the scenes themselves differ, as at night, and
    they wreck FrozenBN layers that hold ImageNet's.

    A source model that is blinded by the shift cannot vouch for any box. The model with the
    target's statistics in its first layer alone can: that undoes much of a change in light or
    contrast, but does not amplify the background.
    """
    source, baseline = copy_state(model), measure("")
    measure_statistics(model, passes(), rois)
    target, first_layer = copy_state(model), next(iter(statistics_layers(model)))
    for share in shares:
        name = f"norm statistics that are {share:.0%} the target's"
        model.load_state_dict(state := _blend(source, target, share))
        found = measure(name)
        if fills_only_empty_images(found, baseline):
            continue
        if invents_boxes(found.overall, baseline.overall):
            model.load_state_dict(_blend(source, target, 1, f"{first_layer}."))
            cautious = measure("the target's statistics in the first layer").overall
            blinded = cautious.net > 1.5 * max(baseline.overall.net, 0) + 1
            if not blinded or invents_boxes(found.overall, cautious):
                continue
        yield name, found.overall, state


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


def _restorations(
    model: Any, measure: Measure, passes: Passes, rois: int, gains: Sequence[float]
) -> Iterator[Candidate]:
    """Candidates for a model with FrozenBN, whose statistics may be ImageNet's or folded away.

    Restored target images stand in for the source. Each layer is then rescaled so that its
    activation statistics on the real images match those on the restored ones. A candidate may
    find any number of new boxes if they are as consistent as a working detector's.
    """
    source, baseline = copy_state(model), measure("")
    min_ratio = max(baseline.overall.ratio, _SOUND_RATIO) - _RATIO_TOLERANCE

    def stretch(gain: float, image: Tensor) -> Tensor:
        return gain * (image - image.mean(dim=(1, 2), keepdim=True)) + mean_pixel(model)

    remedies: dict[str, Callable[[Tensor], Tensor]] = {
        **{f"{gain:g} times less contrast": partial(stretch, gain) for gain in gains},
        "haze": dehaze,
    }
    for fault, restore in remedies.items():
        model.load_state_dict(source)
        restored = (type(run)(model, [restore(x.float()) for x in run.images]) for run in passes())
        rebase(model, restored, rois)
        measure_statistics(model, passes(), rois)
        name = f"norms that make up for {fault}"
        found = measure(name)
        if fills_only_empty_images(found, baseline):
            continue
        if found.overall.ratio >= min_ratio or not invents_boxes(found.overall, baseline.overall):
            yield name, found.overall, copy_state(model)


@torch.no_grad()
def choose_statistics(
    model: Any,
    measure: Measure,
    passes: Passes,
    rois: int,
    shares: Sequence[float],
    gains: Sequence[float],
) -> str:
    """Give `model` the candidate statistics under which it finds the most consistent objects.

    Args:
        shares: the target's shares in the statistics to try. Without any, nothing is tried.
        gains: the contrast factors to try on a model with FrozenBN.

    Returns:
        A description of the chosen statistics; empty for those that the model came with.
    """
    searches: list[Callable[..., Iterator[Candidate]]] = []
    if shares and statistics_layers(model):
        searches.append(partial(_blends, shares=shares))
    if shares and frozen_layers(model):
        searches.append(partial(_restorations, gains=gains))
    if not searches:
        return ""
    source = copy_state(model)
    best, chosen, chosen_state = max(measure("").overall.net, 0), "", source
    for search in searches:
        model.load_state_dict(source)
        for name, found, state in search(model, measure, passes, rois):
            # Later candidates change more, so each must clearly beat the best.
            if found.net > best + _MARGIN:
                best, chosen, chosen_state = found.net, name, state
    model.load_state_dict(chosen_state)
    return chosen
