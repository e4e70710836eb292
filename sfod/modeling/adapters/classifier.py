"""Classification: one row an image."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import ImageList
from torch import Tensor

from sfod.data.loader import Input
from sfod.losses import Rows
from sfod.modeling.adapters.interface import Pass
from sfod.registry import ADAPTERS


@ADAPTERS.register("TimmClassifier")
class ClassifierPass(Pass):
    task = "classification"
    label_key = "label"

    @staticmethod
    def num_classes(cfg: CfgNode) -> int:
        return cfg.SFOD.CLASSIFIER.NUM_CLASSES

    @staticmethod
    def feature_dim(model: Any) -> int:
        return model.head.in_features

    @cached_property
    def padded(self) -> ImageList:
        return self.model.preprocess_image(self.images)

    @cached_property
    def maps(self) -> dict[str, Tensor]:
        pooled: Any = super().maps
        return {"pooled": pooled}

    @cached_property
    def _rows(self) -> Rows:
        features = self.maps["pooled"]
        groups = torch.arange(len(features), device=features.device)
        return Rows(self.model.head(features).float(), features.float(), groups=groups)

    def sites(self, windows: Tensor, count: int) -> None:
        return None

    def rows(self, sites: None) -> Rows:
        return self._rows

    def labels(self, sites: None, inputs: Sequence[Input]) -> Tensor:
        return torch.tensor([record["label"] for record in inputs], device=self.images[0].device)

    def supervised(self, targets: Sequence[int]) -> dict[str, Tensor]:
        return self.model.losses(self._rows.logits, targets)
