"""A frozen, pretrained detector as a second opinion on the target's objects."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import box_convert

from sfod.data.classes import find_class
from sfod.data.images import resize, to_rgb
from sfod.data.loader import image_format
from sfod.errors import SfodError, some
from sfod.modeling.fusion import fuse

_SHORT_SIDE = 540
_LEAST_SCORE = 0.05


class Foundation:
    """A DETR from `transformers`, by its hub name or folder. Its classes are matched by name.

    Attributes:
        known: which of `classes` it has, by index.
    """

    def __init__(self, name: str, classes: Sequence[str], cfg: CfgNode) -> None:
        if not classes:
            raise SfodError(f"To match {name}'s classes, name the detector's: --classes a,b,...")
        try:
            from transformers import DetrForObjectDetection
        except ImportError as error:
            raise SfodError(
                "This method needs transformers: pip install 'sfod[foundation]'."
            ) from error
        try:
            self.model = DetrForObjectDetection.from_pretrained(name, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise SfodError(f"Cannot load '{name}': {str(error).splitlines()[0]}") from error
        self.device = cfg.MODEL.DEVICE
        self.model.eval().to(self.device)
        self.image_format = image_format(cfg)
        names: Any = self.model.config.id2label
        theirs = [find_class(own, list(names.values())) for own in classes]
        self.known = [index for index, other in enumerate(theirs) if other is not None]
        self._columns = [int(list(names)[other]) for other in theirs if other is not None]
        if not self.known:
            raise SfodError(f"{name} knows none of the classes {some(classes, 20)}.")

    @torch.no_grad()
    def join(self, image: Tensor, own: Instances, weight: float) -> Instances:
        """The detections `own`, fused with this model's at `weight`, on the CPU. Classes that this
        model lacks keep their scores."""
        theirs = self._detect(to_rgb(image.to(self.device), self.image_format)).to("cpu")
        fused = fuse([own, theirs], torch.tensor([1 - weight, weight]))
        known = torch.isin(fused.pred_classes, torch.tensor(self.known))
        fused.scores = fused.scores.where(known, fused.scores / (1 - weight))
        return fused

    def _detect(self, image: Tensor) -> Instances:
        height, width = image.shape[1:]
        scale = min(_SHORT_SIDE / min(height, width), 1333 / max(height, width))
        pixels = resize(image / 255, (max(round(height * scale), 1), max(round(width * scale), 1)))
        mean, deviation = pixels.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
            ..., None, None
        ]
        output = self.model(pixel_values=((pixels - mean) / deviation)[None])
        scores = output.logits[0].softmax(dim=1)[:, self._columns]
        query, column = (scores > _LEAST_SCORE).nonzero().T
        boxes = box_convert(output.pred_boxes[0][query], "cxcywh", "xyxy")
        return Instances(
            (height, width),
            pred_boxes=Boxes(boxes * boxes.new_tensor([width, height] * 2)),
            scores=scores[query, column],
            pred_classes=torch.tensor(self.known, device=column.device)[column],
        )
