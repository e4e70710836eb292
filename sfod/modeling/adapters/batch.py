"""What a layer may need to know of the batch that is going through its model."""

from collections.abc import Sequence

import torch
from detectron2.structures import ImageList
from torch import Tensor


class Batch:
    """Backbones pass only a tensor, so the model's layers share this beside it.

    Attributes:
        filled: [N, 2], the fraction of the padded height and width that each image covers.
        domains: [N], each image's index in `DATASETS.TRAIN`, or -1 for the target.
    """

    filled: Tensor
    domains: Tensor

    def describe(self, images: ImageList, domains: Sequence[int]) -> None:
        """Called before each pass."""
        device = images.tensor.device
        padded = torch.tensor(images.tensor.shape[2:], device=device)
        self.filled = torch.tensor(images.image_sizes, device=device) / padded
        self.domains = torch.tensor(domains, device=device)

    def extents(self, x: Tensor) -> Tensor:
        """[N, 2], the height and width of each image in the maps `x`, without its padding."""
        return (self.filled * self.filled.new_tensor(x.shape[2:]) - 1e-3).ceil().long()

    def cells(self, x: Tensor, grid: int = 1) -> Tensor:
        """Masks [N, grid², H, W] that cut each image of the maps `x` up, without its padding."""
        parts, sides = torch.arange(grid, device=x.device)[:, None], []
        for valid, size in zip(self.extents(x).T[..., None, None], x.shape[2:]):
            sides.append(torch.arange(size, device=x.device) * grid // valid == parts)
        return (sides[0][:, :, None, :, None] & sides[1][:, None, :, None]).flatten(1, 2).float()

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's mean and biased variance, [N, C] in float32, without its padding."""
        mean, variance = cell_moments(x, self.cells(x))
        return mean[:, 0], variance[:, 0]


def cell_moments(x: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and biased variance [N, P, C] of maps [N, C, H, W] in `cells` [N, P, H, W]."""
    with torch.autocast(x.device.type, enabled=False):
        rows, cells = x.float().flatten(2).mT, cells.flatten(2)
        shares = cells / cells.sum(dim=2, keepdim=True).clamp(min=1)
        mean = shares @ rows
        return mean, (shares @ rows.square() - mean.square()).clamp(min=0)
