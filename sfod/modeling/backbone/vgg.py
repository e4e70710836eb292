"""VGG-16 with its box head."""

from collections.abc import Sequence

import torch.nn.functional as F
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, Backbone
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import Tensor, nn

from sfod.registry import BACKBONES


@BACKBONES.register("vgg16")
class VGG16(Backbone):
    """VGG-16 without its last pooling, giving "conv5" at stride 16, in torchvision's key names.

    Args:
        frozen_blocks: how many of the five blocks do not train.
    """

    def __init__(
        self,
        batch_norm: bool = False,
        frozen_blocks: int = 2,
        widths: Sequence[int] = (64, 128, 256, 512, 512),
    ) -> None:
        super().__init__()
        self.features, channels = nn.Sequential(), 3
        for block, (width, depth) in enumerate(zip(widths, (2, 2, 3, 3, 3), strict=True)):
            if block:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                conv, channels = nn.Conv2d(channels, width, 3, padding=1), width
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
                norm = [nn.BatchNorm2d(width)] if batch_norm else []
                self.features.extend([conv, *norm, nn.ReLU(inplace=True)])
            if block < frozen_blocks:
                self.features.requires_grad_(False)
        self._out_features = ["conv5"]
        self._out_feature_channels = {"conv5": channels}
        self._out_feature_strides = {"conv5": 16}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"conv5": self.features(x)}


@ROI_BOX_HEAD_REGISTRY.register()
class VGGBoxHead(FastRCNNConvFCHead):
    """detectron2's box head under the same keys, with VGG's dropout of 0.5 after each fully
    connected layer."""

    def forward(self, x: Tensor) -> Tensor:
        for name, layer in self.named_children():
            x = layer(x)
            if name.startswith("fc_relu"):
                x = F.dropout(x, 0.5, self.training)
        return x
