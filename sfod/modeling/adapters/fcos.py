"""detectron2's FCOS."""

from typing import Any

from detectron2.structures import Instances
from torch import Tensor

from sfod.modeling.adapters.detector import DetectorPass, clipped
from sfod.modeling.adapters.retinanet import LEAST_POSITIVES
from sfod.registry import ADAPTERS


@ADAPTERS.register("FCOS")
class FCOSPass(DetectorPass):
    """Its losses cannot ignore a region."""

    has_features = False

    def _head(self) -> tuple[Any, list[Tensor], list[list[Tensor]]]:
        """The batch, its maps and the head's outputs on them, as the model's methods take them."""
        maps = [self.maps[name] for name in self.model.head_in_features]
        outputs = [[x.float().contiguous() for x in part] for part in self.model.head(maps)]
        return self.padded, maps, outputs

    def detections(self) -> list[Instances]:
        return clipped(self.model.forward_inference(*self._head()))

    def box_losses(
        self, objects: list[Instances], ignored: list[Tensor], heads: bool
    ) -> dict[str, Tensor]:
        # detectron2 carries this average of the positive anchors between steps but never saves it.
        # Centre sampling gives an object about as many as LEAST_POSITIVES.
        self.model.loss_normalizer = LEAST_POSITIVES * max(sum(map(len, objects)), len(objects))
        return self.model.forward_training(*self._head(), objects)
