"""What the adapters of detectors share. A detector's sites are RoIs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import box_area

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.losses import Rows
from sfod.modeling.adapters.interface import Pass
from sfod.modeling.boxes import MATCH_IOU, best_overlap

_STOCK_LOSSES = re.compile(r"loss_(cls|box_reg|rpn_cls|rpn_loc)(_stage\d+)?")


@contextmanager
def boxes_only(heads: Any) -> Iterator[None]:
    """Switch off the mask and keypoint heads, for which there are no labels."""
    on = [name for name in ("mask_on", "keypoint_on") if getattr(heads, name, False)]
    for name in on:
        setattr(heads, name, False)
    try:
        yield
    finally:
        for name in on:
            setattr(heads, name, True)


@dataclass(eq=False)
class BoxSites:
    """Each image's boxes [n, 4], and where they stand among the candidates of their `owner`."""

    boxes: list[Tensor]
    owner: "DetectorPass | None"
    indices: list[Tensor]


@dataclass
class BoxOutputs:
    """Logits [R, K + 1] with background last, features [R, D], and box deltas [R, K or 1, 4]."""

    logits: Tensor
    features: Tensor
    deltas: Tensor


@dataclass
class StageOutputs:
    """What one stage of a box head predicts.

    Attributes:
        boxes: each image's [n, 4] in view pixels, which the `outputs` are for.
        box_coder: the `Box2BoxTransform` of its deltas.
        min_iou: the overlap from which this stage takes a box for an object.
    """

    boxes: list[Tensor]
    outputs: BoxOutputs
    box_coder: Any
    min_iou: float


def clipped(detections: list[Instances]) -> list[Instances]:
    """The `detections`, with their boxes clipped to their images in place."""
    for found in detections:
        found.pred_boxes.clip(found.image_size)
    return detections


class DetectorPass(Pass):
    """An adapter for one more kind of detector fills in `detections` and `box_losses`. Unless it
    sets `has_features` to False, it also fills in the other methods that raise here."""

    task = "detection"
    label_key = "instances"

    @cached_property
    def _outputs(self) -> dict[BoxSites, BoxOutputs]:
        return {}

    @staticmethod
    def num_classes(cfg: CfgNode) -> int:
        return cfg.MODEL.ROI_HEADS.NUM_CLASSES

    @staticmethod
    def levels(model: Any) -> list[str]:
        """The names of the maps that it detects on."""
        raise NotImplementedError

    @property
    def box_coder(self) -> Any:
        """The `Box2BoxTransform` of the deltas that `predict` gives."""
        raise NotImplementedError

    def candidates(self, count: int) -> list[Tensor]:
        """At least `count` boxes an image where it has them, likeliest first, in view pixels."""
        raise NotImplementedError

    def predict(self, sites: BoxSites) -> BoxOutputs:
        """The head's outputs at `sites`."""
        raise NotImplementedError

    def site_levels(self, sites: BoxSites) -> Tensor:
        """The index [R] into `levels` of the map that each site is read from."""
        raise NotImplementedError

    def detections(self) -> list[Instances]:
        """The final boxes of a model in evaluation mode, in view pixels."""
        raise NotImplementedError

    def box_losses(
        self, objects: list[Instances], ignored: list[Tensor], heads: bool
    ) -> dict[str, Tensor]:
        """The detector's losses, with nothing taught about the `ignored` boxes.

        Without `heads`, only the losses of a proposal stage.
        """
        raise NotImplementedError

    def stages(self, boxes: list[Tensor]) -> list[StageOutputs]:
        """The box head on `boxes` in view pixels. A cascade refines them from stage to stage."""
        sites = BoxSites([self.to_plain(x, i) for i, x in enumerate(boxes)], None, [])
        return [StageOutputs(boxes, self.predict(sites), self.box_coder, MATCH_IOU)]

    def custom_losses(self, objects: list[Instances]) -> dict[str, Tensor]:
        """The losses that a user's subclass adds in its `forward`, which `box_losses` bypasses."""
        parts = (self.model, getattr(self.model, "roi_heads", self.model))
        if all(type(part).forward.__module__.startswith("detectron2.") for part in parts):
            return {}
        inputs = [{"image": x, "instances": truth} for x, truth in zip(self.images, objects)]
        try:
            with boxes_only(parts[1]):
                losses = type(self.model).forward(self.model, inputs)
        except (KeyError, AttributeError) as error:
            raise SfodError(
                f"sfod cannot train the losses of {type(self.model).__name__}: its forward needs "
                f"more than an image, boxes and classes ({error})."
            ) from error
        return {name: x for name, x in losses.items() if not _STOCK_LOSSES.fullmatch(name)}

    def sites(self, windows: Tensor, count: int) -> BoxSites:
        boxes, indices = [], []
        for i, (found, window) in enumerate(zip(self.candidates(count), windows)):
            found, window = self.to_plain(found, i), window.to(found.device)
            centres = (found[:, :2] + found[:, 2:]) / 2
            inside = ((centres >= window[:2]) & (centres <= window[2:])).all(dim=1)
            indices.append(inside.nonzero()[:count, 0])
            boxes.append(found[indices[-1]])
        return BoxSites(boxes, self, indices)

    def view_boxes(self, sites: BoxSites) -> list[Boxes]:
        """`sites` in this pass's pixels."""
        return [Boxes(self.to_view(boxes, i)) for i, boxes in enumerate(sites.boxes)]

    def outputs(self, sites: BoxSites) -> BoxOutputs:
        """`predict(sites)`, computed once."""
        if sites not in self._outputs:
            self._outputs[sites] = self.predict(sites)
        return self._outputs[sites]

    def rows(self, sites: BoxSites) -> Rows:
        outputs = self.outputs(sites)
        groups = torch.cat([torch.full_like(index, i) for i, index in enumerate(sites.indices)])
        return Rows(outputs.logits, outputs.features.float(), groups=groups)

    def labels(self, sites: BoxSites, inputs: Sequence[Input]) -> Tensor:
        labels = []
        for boxes, record in zip(sites.boxes, inputs):
            truth = record["instances"].to(boxes.device)
            overlap, index = best_overlap(boxes, truth.gt_boxes.tensor)
            classes = F.pad(truth.gt_classes, (0, 1), value=-1)[index]
            labels.append(classes.masked_fill(overlap < MATCH_IOU, -1))
        return torch.cat(labels)

    def supervised(self, targets: Sequence[Instances], heads: bool = True) -> dict[str, Tensor]:
        objects, ignored, device = [], [], self.images[0].device
        for i, (target, size) in enumerate(zip(targets, self.sizes)):
            whole = self.to_view(target.gt_boxes.tensor, i)
            boxes = Boxes(whole.clone())
            boxes.clip(size)
            # An object that a crop has mostly cut away is ignored.
            taught = (target.gt_classes >= 0) & (boxes.area() > 0.5 * box_area(whole))
            corners, classes, regions = (
                x.to(device, non_blocking=True)
                for x in (
                    boxes.tensor[taught],
                    target.gt_classes[taught],
                    boxes.tensor[~taught & boxes.nonempty()],
                )
            )
            objects.append(Instances(size, gt_boxes=Boxes(corners), gt_classes=classes))
            ignored.append(regions)
        return self.box_losses(objects, ignored, heads) | self.custom_losses(objects)
