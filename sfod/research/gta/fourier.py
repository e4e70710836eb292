"""Fourier domain adaptation, one of Generalize-then-Adapt's augmentation groups."""

import torch
from torch import Tensor

from sfod.data.images import resize


def swap_amplitudes(image: Tensor, other: Tensor, reach: int = 2) -> Tensor:
    """`image` with the amplitudes of `other` up to `reach` cycles: FDA (Yang and Soatto, 2020)."""
    size = (image.shape[1], image.shape[2])
    own, new = torch.fft.fft2(image), torch.fft.fft2(resize(other, size))
    down, across = (torch.fft.fftfreq(n, 1 / n, device=image.device).abs() <= reach for n in size)
    amplitudes = torch.where(down[:, None] & across, new.abs(), own.abs())
    return torch.fft.ifft2(torch.polar(amplitudes, own.angle())).real.clamp(0, 1)
