"""What other libraries' detectors share. Each is wrapped as a detectron2 meta-architecture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from sfod.data.loader import Input
from sfod.modeling.adapters.detector import DetectorPass


def freeze_norm(network: nn.Module, name: str) -> None:
    """Replace a batch-norm layer, frozen or not, by detectron2's FrozenBN with the same keys."""
    layer: Any = network.get_submodule(name)
    frozen = FrozenBatchNorm2d(len(layer.weight), getattr(layer, "eps", 1e-5))
    frozen.load_state_dict(layer.state_dict(), strict=False)
    network.set_submodule(name, frozen)


class LibraryDetector(nn.Module):
    """Another library's `network`, run with that library's own preprocessing and losses.

    In evaluation mode it takes RGB images of any size, and resizes them as the library does.

    Attributes:
        result: the name under which `save` writes it in an output folder.
    """

    result: ClassVar[str]
    is_from_library = True
    resizes_images = True
    pixel_mean: Tensor

    def __init__(self, network: Any, mean: Sequence[float]) -> None:
        super().__init__()
        self.network = network.requires_grad_(True)
        self.register_buffer("pixel_mean", 255 * torch.tensor(mean).view(-1, 1, 1), False)

    def normalize(self, images: Tensor) -> Tensor:
        """Images [B, 3, H, W] from 0 to 255 as the backbone takes them, at their present size."""
        raise NotImplementedError

    def detect(self, images: Sequence[Tensor], resize: bool) -> list[Instances]:
        """The detections on images [3, H, W] from 0 to 255, best first and in their pixels.

        Unless `resize`, the network sees each image at its present size, if it can.
        """
        raise NotImplementedError

    def losses(
        self, images: Sequence[Tensor], objects: Sequence[Instances], resize: bool
    ) -> dict[str, Tensor]:
        """The library's training losses for the `gt_boxes` and `gt_classes` of `objects`."""
        raise NotImplementedError

    def save(self, path: Path, classes: Sequence[str]) -> None:
        """Write the network in the form that its library loads."""
        raise NotImplementedError

    def own_keys(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A state dict under this model's keys, if it has the library's own."""
        if any(key.startswith("network.") for key in state):
            return state
        return {f"network.{key}": value for key, value in state.items()}

    def forward(self, batched_inputs: Sequence[Input]) -> Any:
        device = self.pixel_mean.device
        images = [record["image"].to(device) for record in batched_inputs]
        if self.training:
            objects = [record["instances"].to(device) for record in batched_inputs]
            return self.losses(images, objects, resize=True)
        outputs = []
        for record, found in zip(batched_inputs, self.detect(images, resize=True)):
            height, width = found.image_size
            size = (record.get("height", height), record.get("width", width))
            found.pred_boxes.scale(size[1] / width, size[0] / height)
            outputs.append({"instances": Instances(size, **found.get_fields())})
        return outputs


def as_instances(image: Tensor, found: Mapping[str, Tensor], most: int) -> Instances:
    """The `most` best of the "boxes", "scores" and "labels" that a library found on an image."""
    best = found["scores"].argsort(descending=True)[:most]
    return Instances(
        (image.shape[1], image.shape[2]),
        pred_boxes=Boxes(found["boxes"][best]),
        scores=found["scores"][best].float(),
        pred_classes=found["labels"][best],
    )


class LibraryPass(DetectorPass):
    """The adapter of a `LibraryDetector`. The libraries' losses cannot ignore a region."""

    has_features = False

    @staticmethod
    def normalize(model: Any, pixels: Tensor) -> Tensor:
        return model.normalize(pixels)

    def detections(self) -> list[Instances]:
        return self.model.detect(self.images, resize=False)

    def box_losses(
        self, objects: list[Instances], ignored: list[Tensor], heads: bool
    ) -> dict[str, Tensor]:
        return self.model.losses(self.images, objects, resize=False)

    def custom_losses(self, objects: list[Instances]) -> dict[str, Tensor]:
        return {}
