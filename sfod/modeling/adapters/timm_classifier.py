"""Any timm classifier as a detectron2 meta-architecture."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import ImageList
from torch import Tensor, nn

from sfod.data.images import resize
from sfod.data.loader import Input
from sfod.errors import SfodError, nearest


@META_ARCH_REGISTRY.register()
class TimmClassifier(nn.Module):
    """Returns `{"logits": [K]}` for each image, which it first stretches to `size` × `size`."""

    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        name: str,
        num_classes: int,
        size: int,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
    ) -> None:
        import timm  # slow to import, and detection does without it

        super().__init__()
        if not timm.is_model(name):
            raise SfodError(f"timm has no model '{name}'. {nearest(name, timm.list_models())}")
        self.size = size
        backbone: Any = timm.create_model(name, num_classes=0)
        self.backbone, self.head = backbone, nn.Linear(backbone.head_hidden_size, num_classes)
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "name": cfg.SFOD.CLASSIFIER.NAME,
            "num_classes": cfg.SFOD.CLASSIFIER.NUM_CLASSES,
            "size": cfg.INPUT.MIN_SIZE_TEST,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    def own_keys(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A state dict under this model's keys, if it has timm's own."""
        if any(key.startswith("backbone.") for key in state):
            return state
        top = f"{self.backbone.pretrained_cfg['classifier']}."
        return {
            f"head.{key.removeprefix(top)}" if key.startswith(top) else f"backbone.{key}": value
            for key, value in state.items()
        }

    def preprocess_image(self, images: Sequence[Tensor]) -> ImageList:
        """The normalised batch."""
        size = (self.size, self.size)
        batch = torch.stack([resize(image.to(self.pixel_mean), size) for image in images])
        return ImageList((batch - self.pixel_mean) / self.pixel_std, [size] * len(images))

    def losses(self, logits: Tensor, labels: Sequence[int]) -> dict[str, Tensor]:
        """Cross-entropy over the images whose label is not -1."""
        targets = torch.tensor(labels, device=logits.device)
        total = F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
        return {"loss_cls": total / (targets >= 0).sum().clamp(min=1)}

    def forward(self, batched_inputs: Sequence[Input]) -> Any:
        images = self.preprocess_image([record["image"] for record in batched_inputs])
        logits = self.head(self.backbone(images.tensor))
        if self.training:
            return self.losses(logits, [record["label"] for record in batched_inputs])
        return [{"logits": row} for row in logits]
