"""The interface through which training reaches any model."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import ImageList
from torch import Tensor

from sfod.data.loader import Input
from sfod.losses import Rows
from sfod.modeling.adapters.batch import Batch

NO_FEATURES = (
    "needs RoI features or feature maps, which this kind of detector does not give. The methods "
    "default, mean_teacher and adabn work without them."
)


class Pass:
    """One batch going through one plain model. Each part is computed when first asked for.

    Rows are taken at *sites*, which are given in the coordinates of the plain images. So a teacher
    and a student that see different views of a batch can be asked about the same places.

    Args:
        images: each [3, H, W] in the model's own channel order, 0 to 255.
        windows: [B, 4], the part of its plain image that each shows. By default, all of it.
        domains: each image's index in `DATASETS.TRAIN`. By default -1, the target.

    Attributes:
        task: "detection", "classification" or "segmentation".
        label_key: the key under which an input holds this task's labels.
        has_features: whether it gives rows and feature maps. A detector without them needs only
            `detections` and `box_losses`, and recipes that need more refuse it.
        numbers_background: whether class 0 may be the background, which users need not name.
    """

    task: ClassVar[str]
    label_key: ClassVar[str]
    has_features: ClassVar[bool] = True
    numbers_background: ClassVar[bool] = False

    def __init__(
        self,
        model: Any,
        images: Sequence[Tensor],
        windows: Tensor | None = None,
        domains: list[int] | None = None,
    ) -> None:
        self.model, self.images, self.domains = model, images, domains or [-1] * len(images)
        self.sizes = [(image.shape[1], image.shape[2]) for image in images]
        own = torch.tensor([[0.0, 0.0, width, height] for height, width in self.sizes])
        self.windows = own if windows is None else windows
        scales = own[:, 2:] / (self.windows[:, 2:] - self.windows[:, :2])
        self._on_host = torch.stack([self.windows[:, :2].repeat(1, 2), scales.repeat(1, 2)], dim=1)
        self._on_device = self._on_host.to(images[0].device, non_blocking=True)

    @staticmethod
    def num_classes(cfg: CfgNode) -> int:
        """K, without a detector's background."""
        raise NotImplementedError

    @staticmethod
    def feature_dim(model: Any) -> int:
        """D, the width of the rows' features."""
        raise NotImplementedError

    @staticmethod
    def background_weight(model: Any) -> float:
        """What the background counts in the model's own cross-entropy, where an object counts 1."""
        return 1.0

    @staticmethod
    def normalize(model: Any, pixels: Tensor) -> Tensor:
        """Images [B, C, H, W] from 0 to 255 as the backbone takes them."""
        return (pixels - model.pixel_mean) / model.pixel_std

    def _origin_and_scale(self, boxes: Tensor, index: int) -> Tensor:
        return (self._on_host if boxes.is_cpu else self._on_device)[index]

    def to_view(self, boxes: Tensor, index: int) -> Tensor:
        """Boxes [n, 4] of plain image `index`, in the pixels of this pass's image."""
        origin, scale = self._origin_and_scale(boxes, index)
        return (boxes - origin) * scale

    def to_plain(self, boxes: Tensor, index: int) -> Tensor:
        """The inverse of `to_view`."""
        origin, scale = self._origin_and_scale(boxes, index)
        return boxes / scale + origin

    @cached_property
    def padded(self) -> ImageList:
        """The normalised batch."""
        images = [self.normalize(self.model, image[None])[0] for image in self.images]
        # detectron2's own padding would cut the gradient of generated images.
        unit = max(self.model.backbone.size_divisibility, 1)
        square = getattr(self.model.backbone, "padding_constraints", {}).get("square_size", 0)
        if square:  # as ViTDet is trained
            square = max(square, *(max(size) for size in self.sizes))
        height, width = (-(-max(*sides, square) // unit) * unit for sides in zip(*self.sizes))
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        return ImageList(torch.stack(padded), self.sizes)

    def announce(self) -> Batch:
        """Describe this batch, to the model's layers too if it has any."""
        batch = getattr(self.model, "sfod_batch", None) or Batch()
        batch.describe(self.padded, self.domains)
        return batch

    @cached_property
    def maps(self) -> dict[str, Tensor]:
        """The backbone's outputs, each [B, C, H, W]."""
        if hasattr(self.model, "sfod_batch"):
            self.announce()
        return self.model.backbone(self.padded.tensor.contiguous(memory_format=torch.channels_last))

    def sites(self, windows: Tensor, count: int) -> Any:
        """Places to take rows, chosen without labels, inside `windows` [B, 4].

        `count` is the most that a detector takes from an image.
        """
        raise NotImplementedError

    def rows(self, sites: Any) -> Rows:
        """The predictions at `sites`, with each row's place in the batch as its group."""
        raise NotImplementedError

    def labels(self, sites: Any, inputs: Sequence[Input]) -> Tensor:
        """The true class [N] at each site of labelled inputs; -1 where there is none."""
        raise NotImplementedError

    def supervised(self, targets: Sequence[Any]) -> dict[str, Tensor]:
        """The model's own training losses, for labels given on the plain images."""
        raise NotImplementedError


Passes = Callable[[], Iterable[Pass]]  # starts one more pass over a sample of a domain
