"""Test-time training by rotation (Sun et al., ICML 2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import ImageList
from torch import Tensor

from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS
from sfod.research.shared.model_parts import branch, output_of


@LAYERS.register("rotation_head")
class RotationHead(Layer):
    """Predicts by which multiple of 90° a square crop was rotated.

    The loss needs no label, so it trains the shared stages on the source and then on the target.
    The paper's network has group norm; here batch norm uses stored statistics on the target.

    Args:
        after: the last shared stage. The head is a copy of the next one.
        side: the largest side of a crop, in pixels. Whole street scenes would be too easy.
        crops: the minimum number of crops in a step.
    """

    def __init__(self, model: Any, after: str = "res3", side: int = 96, crops: int = 32) -> None:
        super().__init__()
        self.after, self.side, self.crops = after, side, crops
        self.head = branch(model, after, 4, depth=1)

    def forward(self, step: Step) -> Tensor:
        run, crops = step.student, []
        sizes = run.padded.image_sizes
        side, count = min(self.side, *map(min, sizes)), max(self.crops, len(sizes))
        turns = torch.randperm(count) % 4
        for index, turn in enumerate(turns.tolist()):
            y, x = (int(torch.randint(n - side + 1, ())) for n in sizes[index % len(sizes)])
            crop = run.padded.tensor[index % len(sizes), :, y : y + side, x : x + side]
            crops.append(crop.rot90(turn, (1, 2)))
        images = ImageList(torch.stack(crops), [(side, side)] * count)
        run.model.sfod_batch.describe(images, run.domains[:1] * count)
        logits = self.head(output_of(run.model, self.after, images.tensor)).float()
        return F.cross_entropy(logits, turns.to(logits.device))
