"""Cross-Patch Style Swap (Zhao et al., TCSVT 2022)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfod.modeling.adapters.batch import Batch, cell_moments
from sfod.registry import LAYERS
from sfod.research.shared.style import StyleShuffle


@LAYERS.register("patch_style_swap")
class PatchStyleSwap(StyleShuffle):
    """Cross-Patch Style Swap (Zhao et al., TCSVT 2022).

    Feature maps are cut into `grid` × `grid` patches, and the patches' channel means and standard
    deviations are permuted across the batch. Every image contributes to the loss; in the authors'
    code only the first does.
    """

    def __init__(
        self,
        model: Any,
        batch: Batch,
        after: Sequence[str] = ("stem", "res2"),
        p: float = 0.3,
        grid: int = 2,
    ) -> None:
        super().__init__(model, batch, after, p)
        self.grid = grid

    def shuffle(self, x: Tensor) -> Tensor:
        cells = self.batch.cells(x, self.grid)
        mean, variance = cell_moments(x.detach(), cells)
        deviation, order = (variance + 1e-6).sqrt(), torch.randperm(cells.shape[:2].numel())
        new_mean, new_deviation = (v.flatten(0, 1)[order].view_as(v) for v in (mean, deviation))
        scale = new_deviation / deviation
        gain, shift = (
            torch.einsum("npc,nphw->nchw", v, cells).to(x)
            for v in (scale - 1, new_mean - scale * mean)
        )
        return x + x * gain + shift
