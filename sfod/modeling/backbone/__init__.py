"""Backbones: the bridge from sfod's registry to detectron2's, and VGG-16."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone

from sfod.registry import BACKBONES


def _expose(name: str) -> None:
    """Let `MODEL.BACKBONE.NAME: name` build it, with its arguments from `SFOD.BACKBONES`."""

    def build(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
        arguments = cfg.get("SFOD", {}).get("BACKBONES", {}).get(name) or {}
        return BACKBONES.build(name, arguments, cfg=cfg, input_shape=input_shape)

    build.__name__ = name
    BACKBONE_REGISTRY.register(build)


BACKBONES.listeners.append(_expose)
