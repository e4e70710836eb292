"""Checking an exported detector against the PyTorch model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor

from sfod.data.loader import fit_to
from sfod.deployment.formats import Runner
from sfod.errors import SfodError
from sfod.modeling.adapters.library import LibraryDetector

_BOX_TOLERANCE = 0.5  # pixels
_SCORE_TOLERANCE = 0.005
_TIE = 1e-5
_MAX_UNMATCHED = 0.05  # of the boxes: rounding can tip a score over a cut, or a tie in NMS


def probe_images(cfg: CfgNode) -> list[Tensor]:
    """Three images of random blocks: one to trace on, then two of other sizes to check on."""
    random, short = torch.Generator().manual_seed(0), cfg.INPUT.MIN_SIZE_TEST or 480
    channels, images = len(cfg.MODEL.PIXEL_MEAN), []
    for height, width in ((1, 1.25), (1, 1.75), (1.45, 0.85)):
        size = (round(short * height), round(short * width))
        blocks = [torch.rand(1, channels, n, n, generator=random) for n in (5, 13, 31)]
        layers = torch.cat([F.interpolate(x, size) for x in blocks])
        images.append(255 * layers.mean(dim=0))
    return images


def _detections(model: Any, image: Tensor) -> Instances:
    """On the image at its present size, and clipped to it."""
    if not isinstance(model, LibraryDetector):
        return model([{"image": image}])[0]["instances"]
    (found,) = model.detect([image], resize=False)
    return fit_to(found, found.image_size, [])


@torch.no_grad()
def verify(model: Any, exported: Runner, images: Sequence[Tensor]) -> int:
    """Raise unless `exported` finds the `model`'s boxes. Returns how many match."""
    total = 0
    for image in images:
        wanted = _detections(model, image)
        boxes, scores, classes = exported(image)
        same = (
            ((wanted.pred_boxes.tensor[:, None] - boxes).abs().amax(dim=2) <= _BOX_TOLERANCE)
            & ((wanted.scores[:, None] - scores).abs() <= _SCORE_TOLERANCE)
            & (wanted.pred_classes[:, None] == classes)
        )
        # Among boxes that tie for the last place, either model may keep any.
        cut = wanted.scores.min() + _TIE if len(wanted) else 0
        missing = ~same.any(dim=1) & (wanted.scores > cut)
        extra = ~same.any(dim=0) & (scores > cut)
        unmatched = int(max(missing.sum(), extra.sum()))
        if unmatched > _MAX_UNMATCHED * len(wanted) or (scores.diff() > 0).any():
            raise SfodError(
                f"The exported model differs from the PyTorch model on an image of "
                f"{image.shape[2]}×{image.shape[1]}: {unmatched} of {len(wanted)} boxes do not "
                f"match. Nothing was written."
            )
        total += int(same.any(dim=1).sum())
    return total
