"""The detectors of Hugging Face's `AutoModelForObjectDetection`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.ops import box_convert

from sfod.config.checks import MIN_SCORE
from sfod.config.yaml_files import Settings
from sfod.errors import SfodError
from sfod.files import atomic_folder
from sfod.modeling.adapters.huggingface_files import (
    class_names,
    load_pretrained,
    quiet_transformers,
)
from sfod.modeling.adapters.library import LibraryDetector, LibraryPass, as_instances, freeze_norm
from sfod.modeling.fast.precision import run_in_float32
from sfod.registry import ADAPTERS

_UNLIMITED = 100_000  # pixels
_WITH_BACKGROUND_CLASS = ("detr", "yolos", "table-transformer")  # the others take a focal loss
_OUTPUT_LAYERS = ("bbox", "class", "score")  # in the names of those that give boxes and logits


@META_ARCH_REGISTRY.register()
class HuggingFaceDetector(LibraryDetector):
    """Images of different sizes go through it apart, since not every model can mask padding.

    Args:
        name: its name on the hub, or its folder.
        sides: the short side and the longest long side of its input, if not its processor's own.
        min_score, max_detections: of an image's detections. By default there is no maximum.
    """

    result = "model"

    @configurable
    def __init__(
        self,
        *,
        name: str,
        sides: tuple[int, int] | None = None,
        min_score: float = MIN_SCORE,
        max_detections: int = _UNLIMITED,
    ) -> None:
        network, processor = load_pretrained(name)
        if not hasattr(processor, "post_process_object_detection"):
            raise SfodError(f"The processor of '{name}' gives no boxes.")
        super().__init__(network, processor.image_mean)
        self.processor, self.min_score, self.max_detections = processor, min_score, max_detections
        if sides not in (None, self.sides):
            self.sides = sides
        for path, layer in list(network.named_modules()):
            if type(layer).__name__.endswith("FrozenBatchNorm2d"):
                freeze_norm(network, path)
            elif isinstance(layer, nn.Linear) and any(x in path for x in _OUTPUT_LAYERS):
                run_in_float32(layer)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "name": cfg.SFOD.MODEL,
            "sides": (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST),
            "min_score": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @property
    def backbone(self) -> nn.Module:
        return getattr(self.network.base_model, "backbone", self.network.base_model)

    @property
    def takes_any_size(self) -> bool:
        """False if its processor brings every image to one size, as RT-DETR's does."""
        return bool(self.processor.size.get("shortest_edge"))

    @property
    def sides(self) -> tuple[int, int]:
        """The short side, and the most for the long side, of images that lose nothing to it."""
        size = self.processor.size
        if self.takes_any_size:
            return size["shortest_edge"], size.get("longest_edge") or _UNLIMITED
        keys = ("height", "width", "max_height", "max_width")
        return max(size.get(key) or 0 for key in keys), _UNLIMITED

    @sides.setter
    def sides(self, sides: tuple[int, int]) -> None:
        if not self.takes_any_size or min(sides) < 32:
            allowed = "sides from 32 pixels up" if self.takes_any_size else "its own size only"
            raise SfodError(f"This model takes {allowed}, not INPUT.M*_SIZE_TEST {sides}.")
        self.processor.size["shortest_edge"], self.processor.size["longest_edge"] = sides

    def describe(self) -> Settings:
        """What a config must say of this model."""
        config, (short, longest) = self.network.config, self.sides
        queries = getattr(config, "num_queries", getattr(config, "num_detection_tokens", 0))
        return {
            "MODEL": {
                "META_ARCHITECTURE": type(self).__name__,
                "ROI_HEADS": {"NUM_CLASSES": config.num_labels},
            },
            "INPUT": {"MIN_SIZE_TEST": short, "MAX_SIZE_TEST": longest},
            "TEST": {"DETECTIONS_PER_IMAGE": max(queries, 100)},
        }

    def _inputs(self, images: list[Tensor], resize: bool) -> tuple[Any, Tensor]:
        """The network's inputs for images of one size, and the [height, width] in those images'
        pixels that its boxes are relative to. That includes any padding of the processor's."""
        options = {}
        size = torch._shape_as_tensor(images[0])[1:].float()  # which tracing follows
        if self.takes_any_size and not resize:
            options["do_resize"] = False
            if patch := getattr(self.network.config, "patch_size", 0):
                images = [_in_whole_patches(image, patch) for image in images]
        with torch.autocast(images[0].device.type, enabled=False):
            inputs = self.processor(
                images=images, input_data_format="channels_first", return_tensors="pt", **options
            )
        if getattr(self.processor, "pad_size", None) and "pixel_mask" in inputs:
            mask = inputs["pixel_mask"][0].float().cpu()
            size = size / torch.stack([mask[:, 0].mean(), mask[0].mean()])
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(
            memory_format=torch.channels_last
        )
        return inputs.to(images[0].device), size.to(images[0].device)

    def normalize(self, images: Tensor) -> Tensor:
        options = {"do_resize": False, "do_pad": False, "input_data_format": "channels_first"}
        inputs = self.processor(images=list(images), return_tensors="pt", **options)
        return inputs["pixel_values"].to(images.device)

    def detect(self, images: Sequence[Tensor], resize: bool) -> list[Instances]:
        found: dict[int, Any] = {}
        for group in _by_size(images):
            inputs, size = self._inputs([images[i] for i in group], resize)
            results = self.processor.post_process_object_detection(
                self.network(**inputs), self.min_score, size.repeat(len(group), 1)
            )
            found.update(zip(group, results))
        return [as_instances(x, found[i], self.max_detections) for i, x in enumerate(images)]

    def losses(
        self, images: Sequence[Tensor], objects: Sequence[Instances], resize: bool
    ) -> dict[str, Tensor]:
        losses = []
        for group in _by_size(images):
            inputs, size = self._inputs([images[i] for i in group], resize)
            labels = []
            for truth in (objects[i] for i in group):
                boxes = box_convert(truth.gt_boxes.tensor, "xyxy", "cxcywh")
                relative = boxes / size.flip(0).repeat(2)
                labels.append({"class_labels": truth.gt_classes, "boxes": relative})
            losses.append(self._loss(inputs, labels) * len(group) / len(images))
        return {"loss_total": torch.stack(losses).sum()}

    def _loss(self, inputs: Any, labels: list[dict[str, Tensor]]) -> Tensor:
        """transformers raises on outputs that are not finite. Here they give such a loss, so that
        the trainer skips the step."""
        try:
            return self.network(**inputs, labels=labels).loss
        except ValueError:
            outputs = self.network(**inputs)
            if (total := outputs.logits.sum() + outputs.pred_boxes.sum()).isfinite():
                raise
            return total

    def save(self, path: Path, classes: Sequence[str]) -> None:
        config = self.network.config
        if list(classes) != class_names(config):
            config.id2label = dict(enumerate(classes))
            config.label2id = {name: index for index, name in enumerate(classes)}
        with atomic_folder(path) as folder, quiet_transformers():
            self.network.save_pretrained(folder)
            self.processor.save_pretrained(folder)


def _in_whole_patches(image: Tensor, patch: int) -> Tensor:
    """An image stretched just so far that a vision transformer sees all of it."""
    size = [(side + patch - 1) // patch * patch for side in image.shape[1:]]
    return F.interpolate(image[None].float(), size, mode="bilinear")[0]


def _by_size(images: Sequence[Tensor]) -> list[list[int]]:
    """The images' indices, in groups of one size."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[tuple(image.shape)].append(index)
    return list(groups.values())


@ADAPTERS.register("HuggingFaceDetector")
class HuggingFacePass(LibraryPass):
    @staticmethod
    def background_weight(model: Any) -> float:
        config = model.network.config
        return config.eos_coefficient if config.model_type in _WITH_BACKGROUND_CLASS else 1.0
