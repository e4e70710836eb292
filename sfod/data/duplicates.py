"""Telling whether two images show the same moment, as neighbouring frames of a video do.

Two frames of a fixed camera are near-duplicates only if no object has come or gone, so images are
compared cell by cell and not as a whole.
"""

from collections import deque

import torch
import torch.nn.functional as F
from torch import Tensor

_GRID = (36, 64)
_MIN_DEVIATION = 8  # in grey levels, so that the noise of a blank image is not amplified
_TOLERANCE = 0.25  # in standard deviations of the thumbnail


def thumbnail(image: Tensor) -> Tensor:
    """[C, 36, 64] from an image [C, H, W] in 0 to 255, standardised to undo changes of exposure."""
    cells = F.adaptive_avg_pool2d(image.float(), _GRID)
    cells = F.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)  # or thin lines would flicker
    return (cells - cells.mean()) / cells.std().clamp(min=_MIN_DEVIATION)


class Gallery:
    """A set of thumbnails. `thumbnail in gallery` tells whether it holds a near-duplicate.

    Each cell of either thumbnail must lie, within a tolerance, between the lowest and the highest
    of the 3×3 cells around it in the other. That allows for a camera that shakes.

    Args:
        capacity: beyond it, the oldest thumbnail is forgotten.
    """

    def __init__(self, capacity: int | None = None) -> None:
        # Each is [3, C, 36, 64]: the cells, and their lower and upper bounds.
        self._entries: deque[Tensor] = deque(maxlen=capacity)

    @staticmethod
    def _with_bounds(cells: Tensor) -> Tensor:
        lower, upper = -F.max_pool2d(-cells, 3, 1, 1), F.max_pool2d(cells, 3, 1, 1)
        return torch.stack([cells, lower - _TOLERANCE, upper + _TOLERANCE])

    def add(self, cells: Tensor) -> None:
        """Add a `thumbnail`."""
        self._entries.append(self._with_bounds(cells))

    def __contains__(self, cells: Tensor) -> bool:
        _, lower, upper = self._with_bounds(cells)
        return any(
            torch.equal(other, other.clamp(lower, upper))
            and torch.equal(cells, cells.clamp(other_lower, other_upper))
            for other, other_lower, other_upper in self._entries
        )
