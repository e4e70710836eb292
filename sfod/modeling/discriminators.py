"""Domain discriminators. Each gives one logit a position or a row, and mixes no two images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sfod.registry import DISCRIMINATORS


def _normal(layer: nn.Linear, std: float) -> nn.Module:
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class _InstanceNorm(nn.Module):
    """Without affine terms. Unlike torch's, it accepts a 1×1 map."""

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x.float(), dim=(2, 3), correction=0, keepdim=True)
        return (x - mean) * (variance + 1e-5).rsqrt()


class _AtEachPosition(nn.Sequential):
    """Linear layers as 1×1 convolutions. A CPU takes as many positions as its cache holds."""

    def forward(self, maps: Tensor) -> Tensor:
        rows, network = maps.movedim(1, -1).flatten(0, 2), super().forward
        logits = torch.cat(
            [network(part) for part in rows.split(512 if rows.is_cpu else len(rows))]
        )
        return logits.view(len(maps), 1, *maps.shape[2:])


@DISCRIMINATORS.register()
def pointwise(channels: int, hidden: int = 512, std: float = 0.001) -> nn.Module:
    """DA-Faster's image level: [B, C, H, W] -> [B, 1, H, W] by 1×1 convolutions."""
    return _AtEachPosition(
        _normal(nn.Linear(channels, hidden), std),
        nn.ReLU(inplace=True),
        _normal(nn.Linear(hidden, 1), std),
    )


@DISCRIMINATORS.register()
def patch(channels: int, hidden: Sequence[int] = (64,)) -> nn.Module:
    """SOAP's image level: 3×3 convolutions. `hidden` is [64] for VGG, [512, 256] for ResNet."""
    layers = nn.Sequential()
    for index, width in enumerate(hidden):
        norm = [_InstanceNorm()] if index == len(hidden) - 1 else []
        layers.extend([nn.Conv2d(channels, width, 3, padding=1), *norm, nn.LeakyReLU(0.2)])
        channels = width
    return layers.append(nn.Conv2d(channels, 1, 3, padding=1))


@DISCRIMINATORS.register()
def mlp(channels: int, hidden: Sequence[int] = (1024, 1024), dropout: float = 0.5) -> nn.Module:
    """DA-Faster's instance level: [R, D] -> [R, 1]."""
    layers = nn.Sequential()
    for width in hidden:
        layers.extend([_normal(nn.Linear(channels, width), 0.01), nn.ReLU(), nn.Dropout(dropout)])
        channels = width
    return layers.append(_normal(nn.Linear(channels, 1), 0.05))


@DISCRIMINATORS.register()
def linear(channels: int) -> nn.Module:
    """SOAP's instance level. One logit stands for its two-way softmax."""
    return nn.Linear(channels, 1)
