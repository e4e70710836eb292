"""Small detectors of Hugging Face and torchvision, with random weights."""

from collections import OrderedDict
from functools import partial

import torch
import transformers
from torch import nn
from torchvision.models import _api, detection, list_models, resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

NAMES = {0: "N/A", 1: "person", 2: "car", 3: "truck", 4: "bus", 5: "N/A"}
_ANY_SIZE = {"shortest_edge": 48, "longest_edge": 100}
_ONE_SIZE = {"height": 64, "width": 64}
_TRANSFORMER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 8}
_TRANSFORMER |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "id2label": NAMES}
_HYBRID = _TRANSFORMER | {"encoder_hidden_dim": 32, "num_denoising": 4}
_HYBRID |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}


def _resnet(kind, *stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    return kind(**sizes, layer_type="basic", out_features=[f"stage{x}" for x in stages])


def _huggingface_parts(kind):
    t = transformers
    if kind == "detr":
        config = t.DetrConfig(backbone_config=_resnet(t.ResNetConfig, 4), **_TRANSFORMER)
        return config, t.DetrImageProcessor(size=_ANY_SIZE)
    if kind == "deformable_detr":
        backbone = _resnet(t.ResNetConfig, 2, 3)
        config = t.DeformableDetrConfig(
            backbone_config=backbone, num_feature_levels=2, **_TRANSFORMER
        )
        return config, t.DeformableDetrImageProcessor(size=_ANY_SIZE)
    if kind == "yolos":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 8, "image_size": [64, 96], "num_detection_tokens": 8}
        return t.YolosConfig(**sizes, id2label=NAMES), t.YolosImageProcessor(size=_ANY_SIZE)
    hybrid = {"rt_detr": t.RTDetrConfig, "d_fine": partial(t.DFineConfig, depth_mult=1 / 3)}[kind]
    config = hybrid(backbone_config=_resnet(t.RTDetrResNetConfig, 2, 3, 4), **_HYBRID)
    return config, t.RTDetrImageProcessor(size=_ONE_SIZE)


def huggingface_detector(kind, folder):
    """The folder of a model and its processor."""
    torch.manual_seed(0)
    config, processor = _huggingface_parts(kind)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for name, parameter in model.named_parameters():  # so that the queries and the images differ
        if "backbone" not in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _narrow_resnet():
    """The first stages of torchvision's ResNet, which itself has no setting for their widths."""

    def stage(before, width):
        shortcut = nn.Sequential(resnet.conv1x1(before, width, 2), nn.BatchNorm2d(width))
        return nn.Sequential(resnet.BasicBlock(before, width, 2, shortcut))

    layers = OrderedDict(
        conv1=nn.Conv2d(3, 8, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(8),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=nn.Sequential(resnet.BasicBlock(8, 8)),
        layer2=stage(8, 16),
        layer3=stage(16, 32),
    )
    for layer in nn.Sequential(layers).modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return nn.Sequential(layers)


def _small_constructor(family, kind):
    def construct(*, weights=None, weights_backbone=None, num_classes=6, **arguments):
        if kind is detection.FasterRCNN:
            channels, width, top = [8, 16], 8, None
            anchors = detection.rpn.AnchorGenerator([[16], [32], [64]], [[1.0]] * 3)
            arguments |= {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 16}
            arguments |= {"rpn_post_nms_top_n_test": 16}
            arguments |= {"box_head": detection.faster_rcnn.TwoMLPHead(width * 49, 1024)}
        else:
            width = 64 if kind is detection.FCOS else 16  # its heads have 32 groups of channels
            channels, top = [8, 16, 32], LastLevelP6P7(width, width)
        returned = {f"layer{index + 1}": str(index) for index in range(len(channels))}
        backbone = BackboneWithFPN(_narrow_resnet(), returned, channels, width, top)
        return kind(backbone, num_classes, **{"min_size": 48, "max_size": 100} | arguments)

    if f"{family}_small" not in list_models():
        _api.register_model(f"{family}_small")(construct)
    return construct


TORCHVISION = {
    "fasterrcnn": _small_constructor("fasterrcnn", detection.FasterRCNN),
    "retinanet": _small_constructor("retinanet", detection.RetinaNet),
    "fcos": _small_constructor("fcos", detection.FCOS),
}
HUGGINGFACE = ["detr", "deformable_detr", "yolos", "rt_detr", "d_fine"]


def torchvision_detector(family, path, frozen_norm=False):
    """A state dict's file, for `torchvision://FAMILY_small`."""
    torch.manual_seed(0)
    state = TORCHVISION[family]().state_dict()
    for key in state:
        if "classification_head" in key:  # so that the scores are high enough, and do not tie
            state[key] = state[key] * 4 if key.endswith("weight") else torch.zeros_like(state[key])
    kept = {k: x for k, x in state.items() if not (frozen_norm and "num_batches_tracked" in k)}
    torch.save(kept, path)
    return path
