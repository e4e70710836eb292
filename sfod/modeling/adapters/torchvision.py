"""torchvision's Faster R-CNN, RetinaNet and FCOS. Classes keep their numbers, so the background of
a Faster R-CNN is a class that is never predicted."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.models import detection, get_model, list_models
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from sfod.config.yaml_files import Settings
from sfod.errors import SfodError, nearest
from sfod.files import atomic_write
from sfod.modeling.adapters.library import LibraryDetector, LibraryPass, as_instances, freeze_norm
from sfod.modeling.fast.precision import run_in_float32
from sfod.registry import ADAPTERS

SCHEME = "torchvision://"
_FAMILIES = ("fasterrcnn", "retinanet", "fcos")
_OUTPUT_LAYERS = ("cls_logits", "bbox_reg", "bbox_ctrness")


class _Transform(GeneralizedRCNNTransform):
    """torchvision's preprocessing, whose resizing can be switched off."""

    resizes = True

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return super().resize(image, target) if self.resizes else (image, target)


def _float32_maps(backbone: nn.Module, inputs: Any, maps: dict[str, Tensor]) -> dict[str, Tensor]:
    """torchvision casts its anchors and RoIs to the type of the feature maps."""
    return {name: x.float() for name, x in maps.items()}


def _build(name: str, **arguments: Any) -> Any:
    name = name.removeprefix(SCHEME)
    supported = [x for x in list_models() if x.startswith(_FAMILIES)]
    if name not in supported:
        raise SfodError(
            f"sfod takes torchvision's Faster R-CNN, RetinaNet and FCOS, and '{name}' is none of "
            f"them. {nearest(name, supported)}"
        )
    return get_model(name, weights=None, weights_backbone=None, **arguments)


def describe(name: str, state: Mapping[str, Tensor]) -> Settings:
    """What a config must say of the model that the constructor `name` builds for these weights."""
    network = _build(name, num_classes=1)
    heads = ("box_predictor.cls_score.bias", "classification_head.cls_logits.bias")
    key, one_class = next((k, x) for k, x in network.state_dict().items() if k.endswith(heads))
    state = {other.removeprefix("network."): value for other, value in state.items()}
    if key not in state:
        raise SfodError(f"The weights are not those of a {name}: they lack {key}.")
    live = any(x.startswith("backbone.body.") and "num_batches_tracked" in x for x in state)
    head = getattr(network, "roi_heads", network)
    return {
        "MODEL": {
            "META_ARCHITECTURE": TorchvisionDetector.__name__,
            "RESNETS": {"NORM": "BN" if live else "FrozenBN"},
            "ROI_HEADS": {
                "NUM_CLASSES": len(state[key]) // len(one_class),
                "SCORE_THRESH_TEST": head.score_thresh,
            },
        },
        "INPUT": {
            "MIN_SIZE_TEST": network.transform.min_size[-1],
            "MAX_SIZE_TEST": network.transform.max_size,
        },
        "TEST": {"DETECTIONS_PER_IMAGE": head.detections_per_img},
    }


@META_ARCH_REGISTRY.register()
class TorchvisionDetector(LibraryDetector):
    """
    Args:
        name: of a constructor in `torchvision.models.detection`.
        frozen_norm: whether the backbone has FrozenBN, as one that was fine-tuned from pretrained
            weights has.
        sides: the short side and the longest long side of its input.
        min_score, max_detections: of an image's detections.
    """

    result = "state_dict.pth"

    @configurable
    def __init__(
        self,
        *,
        name: str,
        num_classes: int,
        frozen_norm: bool,
        sides: tuple[int, int],
        min_score: float,
        max_detections: int,
    ) -> None:
        network = _build(name, num_classes=num_classes, min_size=sides[0], max_size=sides[1])
        super().__init__(network, network.transform.image_mean)
        head = network.roi_heads if isinstance(network, detection.FasterRCNN) else network
        head.score_thresh, head.detections_per_img = min_score, max_detections
        self.max_detections = max_detections
        network.transform.__class__ = _Transform
        network.backbone.register_forward_hook(_float32_maps)
        for path, layer in list(network.named_modules()):
            if frozen_norm and path.startswith("backbone.") and isinstance(layer, nn.BatchNorm2d):
                freeze_norm(network, path)
            elif path.endswith(_OUTPUT_LAYERS):
                run_in_float32(layer)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "name": cfg.SFOD.MODEL,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "frozen_norm": cfg.MODEL.RESNETS.NORM == "FrozenBN",
            "sides": (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST),
            "min_score": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @property
    def backbone(self) -> nn.Module:
        return self.network.backbone

    def _run(self, images: Sequence[Tensor], resize: bool, targets: Any = None) -> Any:
        self.network.transform.resizes = resize
        return self.network([image / 255 for image in images], targets)

    def normalize(self, images: Tensor) -> Tensor:
        return self.network.transform.normalize(images / 255)

    def detect(self, images: Sequence[Tensor], resize: bool) -> list[Instances]:
        results = self._run(images, resize)
        return [as_instances(*pair, self.max_detections) for pair in zip(images, results)]

    def losses(
        self, images: Sequence[Tensor], objects: Sequence[Instances], resize: bool
    ) -> dict[str, Tensor]:
        targets = [{"boxes": x.gt_boxes.tensor, "labels": x.gt_classes} for x in objects]
        losses = self._run(images, resize, targets)
        return {f"loss_{name.removeprefix('loss_')}": loss for name, loss in losses.items()}

    def save(self, path: Path, classes: Sequence[str]) -> None:
        content = io.BytesIO()
        torch.save(dict(self.network.state_dict()), content)
        with atomic_write(path) as file:
            file.write(content.getbuffer())


@ADAPTERS.register("TorchvisionDetector")
class TorchvisionPass(LibraryPass):
    numbers_background = True
