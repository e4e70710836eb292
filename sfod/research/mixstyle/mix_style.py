"""MixStyle (Zhou et al., ICLR 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfod.losses.needs import Need
from sfod.modeling.adapters.batch import Batch
from sfod.registry import LAYERS
from sfod.research.shared.style import StyleShuffle, partners, restyle, style_of


@LAYERS.register("mixstyle")
class MixStyle(StyleShuffle):
    """MixStyle (Zhou et al., ICLR 2021): each image takes a mix of its style and another's.

    Unlike in the paper, no image is its own partner.

    Args:
        alpha: the image's own weight is drawn from Beta(alpha, alpha).
        across_domains: take the partner from another labelled domain, where the batch has one.
    """

    needs = (Need.TWO_IMAGES,)

    def __init__(
        self,
        model: Any,
        batch: Batch,
        after: Sequence[str] = ("res2", "res3"),
        p: float = 0.5,
        alpha: float = 0.1,
        across_domains: bool = False,
    ) -> None:
        super().__init__(model, batch, after, p)
        self.alpha, self.across_domains = float(alpha), across_domains

    def shuffle(self, x: Tensor) -> Tensor:
        style, partner = style_of(self.batch, x.detach()), partners(len(x), x.device)
        foreign = self.batch.domains[:, None] != self.batch.domains
        if self.across_domains and foreign.any():
            partner = foreign.float().multinomial(1)[:, 0]
        own = torch.distributions.Beta(self.alpha, self.alpha).sample((len(x), 1, 1)).to(style)
        return restyle(x, style, torch.lerp(style[partner], style, own))
