"""The parts that every plain model has, for code that holds a model but no `Pass`."""

from typing import Any

import torch
from torch import Tensor, nn

_RESNET_STAGES = {  # detectron2's names, and those of timm and torchvision
    "stem": "maxpool",
    "res2": "layer1",
    "res3": "layer2",
    "res4": "layer3",
    "res5": "layer4",
}
STAGES = tuple(_RESNET_STAGES)
CLASS_SCORES = "class_scores"  # how SFOD.FROZEN names the `class_score_parameters`
_CLASS_SCORE_LAYERS = {
    *("cls_score", "cls_logits"),  # in detectron2 and torchvision
    *("class_labels_classifier", "class_embed", "enc_score_head"),  # in transformers
}


def device_of(model: Any) -> torch.device:
    """Where a model computes."""
    return model.pixel_mean.device


def mean_pixel(model: Any) -> Tensor:
    """[C, 1, 1], the mean colour of the images that it was trained on, from 0 to 255."""
    return model.pixel_mean


def backbone_of(model: Any) -> Any:
    """Everything below the heads, with any feature pyramid."""
    return model.backbone


def trunk(model: Any) -> Any:
    """The backbone, without a feature pyramid or a library's wrappers."""
    backbone = backbone_of(model)
    resnets = (x for x in backbone.modules() if hasattr(x, "layer1") or hasattr(x, "embedder"))
    return getattr(backbone, "bottom_up", None) or next(resnets, backbone)


def stages(model: Any) -> dict[str, nn.Module]:
    """Those of `STAGES` that the backbone has."""
    network = trunk(model)
    if hasattr(network, "embedder"):  # a convolutional backbone of transformers
        return dict(zip(STAGES, [network.embedder, *network.encoder.stages]))
    children = dict(network.named_children())
    found = {x: children.get(x, children.get(other)) for x, other in _RESNET_STAGES.items()}
    return {name: module for name, module in found.items() if module is not None}


def stage_modules(model: Any, name: str) -> list[nn.Module]:
    """One of `stages`, in order. timm's stem is several modules, ending in the pooling."""
    last, children = stages(model)[name], list(trunk(model).children())
    return children[: children.index(last) + 1] if name == "stem" else [last]


def stage_parameters(model: Any, name: str) -> list[nn.Parameter]:
    """The parameters of one of `stages`."""
    return [parameter for module in stage_modules(model, name) for parameter in module.parameters()]


def class_score_parameters(model: Any) -> list[nn.Parameter]:
    """The parameters of a detector's last layers, which turn features into class scores."""
    found = []
    for name, parameter in model.named_parameters():
        path = name.split(".")
        # torchvision's RPN gives its objectness the name of a class score.
        if _CLASS_SCORE_LAYERS.intersection(path) and "rpn" not in path:
            found.append(parameter)
    return found
