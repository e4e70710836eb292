"""Teaching a backbone's first stages to undo haze, by feature distillation.

Every position of a feature map is a target, so this takes far fewer images than learning from
boxes does. With f the stages as they were, and g as they become:

    loss = mean((g(hazy) - f(dehazed))²) + mean((g(varied) - f(varied))²)

Both terms are divided by the variance of f. The second keeps the model working on other images than
the target's. Those are not at hand, so dehazed crops in other sizes and colours stand in for them.
"""

import copy
import random
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.data.haze import dehaze
from sfod.data.images import resize
from sfod.data.loader import Input
from sfod.data.views import chance
from sfod.losses.distributed import average_in_place
from sfod.modeling.adapters import Pass
from sfod.modeling.adapters.parts import stage_modules, stages
from sfod.modeling.layers import layers_of
from sfod.progress import track

_STAGES = ("stem", "res2", "res3")
_CROPS_PER_IMAGE = 30
_BATCH_SIZE = 4  # one varied crop, and three hazy ones
_DEHAZED_FRACTION = 0.25  # of the images in `dehaze_some`
_MAX_ENLARGEMENT = 3
_CROP_SIDE = 192
_LEARNING_RATE = 3e-4
_WARMUP_STEPS = 10


def _first_stages(model: Any) -> nn.Sequential:
    return nn.Sequential(*(module for name in _STAGES for module in stage_modules(model, name)))


def can_learn_dehazing(model: Any) -> bool:
    """Whether the backbone has those stages, without added layers, and any of them may train."""
    if layers_of(model) or not all(name in stages(model) for name in _STAGES):
        return False
    return any(parameter.requires_grad for parameter in _first_stages(model).parameters())


def _crop(pair: Tensor, side: int, draw: random.Random) -> Tensor:
    top, left = (draw.randint(0, length - side) for length in pair.shape[2:])
    return pair[..., top : top + side, left : left + side]


def _vary(crop: Tensor, draw: random.Random) -> Tensor:
    """A part of a square crop [C, S, S] from 0 to 255, enlarged to its size, with a random gamma
    for each channel."""
    side = crop.shape[1]
    part = max(round(side / draw.uniform(1, _MAX_ENLARGEMENT)), 1)
    enlarged = resize(crop[:, :part, :part], (side, side))
    shared = draw.uniform(-0.7, 0.3)
    log_gammas = [shared + draw.uniform(-0.5, 0.5) for _ in range(len(crop))]
    return 255 * (enlarged / 255) ** crop.new_tensor(log_gammas).exp()[:, None, None]


@torch.enable_grad()
def learn_dehazing(model: Any, adapter: type[Pass], images: Iterable[Tensor]) -> None:
    """Train the first stages of `model`, which is in evaluation mode, on crops of hazy `images`.

    Each process trains on its own images, and their weights are averaged at the end.
    """
    pairs = [torch.stack([image, dehaze(image)]) for image in images]
    side = min([_CROP_SIDE, *(length for pair in pairs for length in pair.shape[2:])])
    student = _first_stages(model)
    teacher = copy.deepcopy(student).requires_grad_(False)
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, _LEARNING_RATE)
    steps, draw = _CROPS_PER_IMAGE * len(pairs) // _BATCH_SIZE, random.Random(0)
    for step in track(range(steps), "Learning to undo haze"):
        rate = min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
        optimizer.param_groups[0]["lr"] = rate * _LEARNING_RATE
        crops = [_crop(pair, side, draw) for pair in draw.choices(pairs, k=_BATCH_SIZE)]
        hazy, dehazed = torch.stack(crops, dim=1).float()
        hazy[0] = dehazed[0] = _vary(dehazed[0], draw)
        features, wanted = (
            network(adapter.normalize(model, x).contiguous(memory_format=torch.channels_last))
            for network, x in ((student, hazy), (teacher, dehazed))
        )
        loss = F.mse_loss(features[1:], wanted[1:]) + F.mse_loss(features[0], wanted[0])
        (loss / (wanted.var() + 1e-12)).backward()
        optimizer.step()
        optimizer.zero_grad()
    average_in_place([parameter.data for parameter in trained])


def dehaze_some(batch: Iterable[Input]) -> None:
    """Dehaze a random quarter of a training step's images, in place. Trained on hazy images
    alone, the first stages would forget clear weather."""
    for record in batch:
        if chance(_DEHAZED_FRACTION):
            record["image"] = dehaze(record["image"])
