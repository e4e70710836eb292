"""RetinaNet. A site is read at the anchor that fits it best."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from sfod.modeling.adapters.detector import BoxOutputs, BoxSites, DetectorPass, clipped
from sfod.modeling.boxes import best_overlap
from sfod.registry import ADAPTERS

LEAST_POSITIVES = 8  # an image; keeps the loss of a batch without objects in scale


@ADAPTERS.register("RetinaNet")
class RetinaNetPass(DetectorPass):
    """Its sigmoid logits get a zero for the background, and stand in for the features too."""

    @staticmethod
    def num_classes(cfg: CfgNode) -> int:
        return cfg.MODEL.RETINANET.NUM_CLASSES

    @staticmethod
    def feature_dim(model: Any) -> int:
        return model.num_classes

    @staticmethod
    def levels(model: Any) -> list[str]:
        return list(model.head_in_features)

    @cached_property
    def _dense(self) -> tuple[list[Boxes], list[Tensor], list[Tensor]]:
        """For each level: A anchors, logits [B, A, K] and deltas [B, A, 4]."""
        maps = [self.maps[name] for name in self.model.head_in_features]
        logits, deltas = (
            [x.float().permute(0, 2, 3, 1).reshape(len(x), -1, width) for x in outputs]
            for outputs, width in zip(self.model.head(maps), (self.model.num_classes, 4))
        )
        return self.model.anchor_generator(maps), logits, deltas

    @cached_property
    def _anchors(self) -> Tensor:
        return Boxes.cat(self._dense[0]).tensor

    @property
    def box_coder(self) -> Any:
        return self.model.box2box_transform

    def candidates(self, count: int) -> list[Tensor]:
        scores = torch.cat([logits.amax(dim=2) for logits in self._dense[1]], dim=1)
        best = scores.topk(min(2 * count, scores.shape[1]), dim=1).indices  # some lie in padding
        return list(self._anchors[best])

    def _nearest(self, sites: BoxSites) -> list[Tensor]:
        nearest = [best_overlap(boxes.tensor, self._anchors)[1] for boxes in self.view_boxes(sites)]
        return [index.clamp(max=len(self._anchors) - 1) for index in nearest]

    def predict(self, sites: BoxSites) -> BoxOutputs:
        nearest, coder = self._nearest(sites), self.box_coder
        logits, deltas = (
            torch.cat([image[index] for image, index in zip(torch.cat(levels, dim=1), nearest)])
            for levels in self._dense[1:]
        )
        boxes = coder.apply_deltas(deltas, self._anchors[torch.cat(nearest)])
        deltas = coder.get_deltas(Boxes.cat(self.view_boxes(sites)).tensor, boxes)
        return BoxOutputs(F.pad(logits, (0, 1)), logits, deltas[:, None])

    def site_levels(self, sites: BoxSites) -> Tensor:
        ends = torch.tensor([len(anchors) for anchors in self._dense[0]]).cumsum(dim=0)
        return torch.bucketize(
            torch.cat(self._nearest(sites)), ends.to(self._anchors.device), right=True
        )

    def detections(self) -> list[Instances]:
        anchors, logits, deltas = self._dense
        found = [
            self.model.inference_single_image(
                anchors, [x[i].sigmoid() for x in logits], [x[i] for x in deltas], size
            )
            for i, size in enumerate(self.sizes)
        ]
        return clipped(found)

    def box_losses(
        self, objects: list[Instances], ignored: list[Tensor], heads: bool
    ) -> dict[str, Tensor]:
        if not heads:
            return {}
        model, (anchors, logits, deltas) = self.model, self._dense
        labels, matched = model.label_anchors(anchors, objects)
        for image_labels, regions in zip(labels, ignored):
            near = best_overlap(self._anchors, regions)[0] > model.anchor_matcher.thresholds[1]
            image_labels[near & (image_labels == model.num_classes)] = -1
        # detectron2 carries this average between steps but never saves it. Use the batch's own.
        positives = sum(int(((x >= 0) & (x < model.num_classes)).sum()) for x in labels)
        model.loss_normalizer = max(positives, LEAST_POSITIVES * len(labels))
        return model.losses(anchors, logits, labels, deltas, matched)
