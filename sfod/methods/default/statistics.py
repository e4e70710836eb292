"""Stage 2: norm statistics, moved towards the target's only as far as that helps."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfod.losses.distributed import all_mean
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

_RESTORED_BATCHES = 4  # both measurements are on the same images, so few are enough
_MAX_CONTRAST = 100  # standard deviation of a restored image's pixels; daylight has about 60
_LEVEL = 0.95  # of the consistent boxes; dehazed views differ more, so they gain more from fusion
_HARMFUL = 0.8  # of the source model's consistent boxes
_MAX_GROWTH = 2.5  # in confident boxes; a real shift gives up to 2, and empty scenes 3 to 25
_RATIO_TOLERANCE = 0.03  # about twice the ratio's noise on 32 real images
_MARGIN = 2  # confident boxes; where objects are rare, chance alone gives one
_SOUND_RATIO = 0.93  # the flip consistency of a detector that works
_RECOVERED = 1.1  # of the source model's consistent boxes; without a shift, chance gives 1.03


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


def invents_boxes(
    candidate: FlipConsistency, baseline: FlipConsistency, tolerance: float = _RATIO_TOLERANCE
) -> bool:
    """Whether a candidate adds boxes that a more cautious model gives no reason to believe.

    Where objects are rare, target statistics amplify the background until it looks like objects.
    Such boxes are many, and less consistent than real ones. With growth = total / baseline.total:

        growth > 2.5,  or  growth > 1.1 and ratio < baseline.ratio - tolerance
    """
    growth = candidate.total / max(baseline.total, 1e-9)
    less_consistent = candidate.ratio < baseline.ratio - tolerance
    return growth > _MAX_GROWTH or (growth > 1.1 and less_consistent)


def fills_only_empty_images(candidate: Consistencies, source: Consistencies) -> bool:
    """Whether a candidate's new boxes lie where the source model saw nothing.

    A domain shift also hides objects in the images where the source model finds some. So a real
    gain shows there too: growth on those images ≥ min(1.5, √(growth on all images)).
    """
    growth = candidate.overall.total / max(source.overall.total, 1e-9)
    needed = min(1.5, math.sqrt(growth)) * source.occupied.total
    return growth > 1.1 and candidate.occupied.total < needed


def is_credible(
    restored: Consistencies, source: Consistencies, tolerance: float = _RATIO_TOLERANCE
) -> bool:
    """Whether to believe the boxes that restoring the images brings out.

    There may be any number of them if they are as consistent as a working detector's.
    """
    working = restored.overall.ratio >= max(source.overall.ratio, _SOUND_RATIO) - tolerance
    sound = working or not invents_boxes(restored.overall, source.overall, tolerance)
    return sound and not fills_only_empty_images(restored, source)


def prefers_dehazing(dehazed: Consistencies, chosen: Consistencies, source: Consistencies) -> bool:
    """Whether the source model on `dehazed` images is the better teacher: if it clearly beats
    the source model on the images as they are, and is about level with the `chosen` statistics.

    Haze hides the distant objects, on which any detector is less consistent. So the ratio may fall
    twice as far as for other candidates.
    """
    needed = max(source.overall.net + _MARGIN, _MARGIN, _LEVEL * chosen.overall.net)
    return dehazed.overall.net > needed and is_credible(dehazed, source, 2 * _RATIO_TOLERANCE)


def shows_shift(source: FlipConsistency, chosen: FlipConsistency) -> bool:
    """Whether there is a sign of a domain shift: the `source` model is less consistent than a
    detector that works, or the `chosen` statistics or dehazing bring out clearly more objects."""
    return source.ratio < _SOUND_RATIO or chosen.net > _RECOVERED * source.net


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
    for share in sorted(shares):
        name = f"norm statistics that are {share:.0%} the target's"
        model.load_state_dict(state := _blend(source, target, share))
        found = measure(name)
        if found.overall.net < _HARMFUL * baseline.overall.net - _MARGIN:
            return  # more of them would do more harm
        if fills_only_empty_images(found, baseline):
            continue
        if invents_boxes(found.overall, baseline.overall):
            model.load_state_dict(_blend(source, target, 1, f"{first_layer}."))
            cautious = measure("the target's statistics in the first layer").overall
            blinded = cautious.net > 1.5 * max(baseline.overall.net, 0) + 1
            if not blinded or invents_boxes(found.overall, cautious):
                continue
        yield name, found.overall, state


@torch.no_grad()
def _imitate(model: Any, restore: Callable[[Tensor], Tensor], passes: Passes, rois: int) -> None:
    """Rescale a model's FrozenBN layers so that its activation statistics on the target's images
    become those that it now has on the restored ones."""
    runs = [(type(run), run.images) for run in islice(passes(), _RESTORED_BATCHES)]
    restored = (adapter(model, [restore(x.float()) for x in images]) for adapter, images in runs)
    rebase(model, restored, rois)
    measure_statistics(model, (adapter(model, images) for adapter, images in runs), rois)


def _restorations(
    model: Any, measure: Measure, passes: Passes, rois: int, gains: Sequence[float]
) -> Iterator[Candidate]:
    """Candidates for a model with FrozenBN, whose statistics may be ImageNet's or folded away.

    Each is made to imitate itself on target images with more contrast, which stand in for the
    source's.
    """
    source, baseline = copy_state(model), measure("")
    images = [x.float() for run in islice(passes(), _RESTORED_BATCHES) for x in run.images]
    contrast = all_mean(torch.stack([x.std(dim=(1, 2)).mean() for x in images]).mean())

    def stretch(gain: float, image: Tensor) -> Tensor:
        return gain * (image - image.mean(dim=(1, 2), keepdim=True)) + mean_pixel(model)

    for gain in (gain for gain in gains if gain * contrast <= _MAX_CONTRAST):
        model.load_state_dict(source)
        _imitate(model, partial(stretch, gain), passes, rois)
        name = f"norms that make up for {gain:g} times less contrast"
        if is_credible(found := measure(name), baseline):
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
