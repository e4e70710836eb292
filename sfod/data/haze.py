"""Measuring and removing haze by the dark channel prior (He et al., CVPR 2009).

Haze mixes in the light of the sky. A clear patch has a nearly black channel somewhere, so its
darkest value is the haze's share. Patches are smoothed, where the paper uses soft matting.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

_PATCH_ROWS = 24
_HAZY = 0.35  # mean share; clear driving scenes have about 0.25 by day, and dense fog 0.65


def _sky_and_share(image: Tensor) -> tuple[Tensor, Tensor]:
    """The sky's colour [C, 1, 1], and the haze's share [1, h, w] of each patch."""
    height, width = image.shape[1:]
    grid = (_PATCH_ROWS, max(round(_PATCH_ROWS * width / height), 1))
    sky = F.adaptive_avg_pool2d(image, grid).amax(dim=(1, 2), keepdim=True).clamp(min=1)
    return sky, -F.adaptive_max_pool2d(-(image / sky).amin(dim=0, keepdim=True), grid)


def look_hazy(images: Sequence[Tensor]) -> bool:
    """Whether at least a quarter of the images [C, H, W] could be hazy."""
    hazy = sum(float(_sky_and_share(image.float())[1].mean()) > _HAZY for image in images)
    return hazy >= max(len(images) / 4, 1)


def dehaze(image: Tensor) -> Tensor:
    """An image [C, H, W] from 0 to 255 without its haze, in the same type."""
    pixels = image.float()
    sky, share = _sky_and_share(pixels)
    smooth = F.avg_pool2d(share, 3, 1, 1, count_include_pad=False)
    haze = F.interpolate(smooth[None], image.shape[1:], mode="bilinear")[0]
    clear = (sky + (pixels - sky) / (1 - 0.95 * haze).clamp(min=0.1)).clamp(0, 255)
    return clear if image.is_floating_point() else clear.round().to(image.dtype)
