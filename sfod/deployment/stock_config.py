"""A config for the adapted detector that detectron2 loads by itself."""

from pathlib import Path

from detectron2.config import CfgNode, get_cfg

from sfod.checkpoint.weights import Weights
from sfod.files import write_text
from sfod.registry import BACKBONES

STOCK_CONFIG_FILE = "detectron2.yaml"


def write_stock_config(cfg: CfgNode, weights: Weights) -> None:
    """Write it beside the `weights`, unless the model has parts that only sfod can build."""
    if weights.layers or cfg.MODEL.BACKBONE.NAME in BACKBONES:
        return
    stock, path = get_cfg(), Path(weights.origin).absolute()
    stock.MODEL, stock.INPUT = cfg.MODEL.clone(), cfg.INPUT.clone()
    stock.defrost()
    stock.MODEL.META_ARCHITECTURE, stock.MODEL.WEIGHTS = cfg.SFOD.DETECTOR, str(path)
    stock.TEST.DETECTIONS_PER_IMAGE = cfg.TEST.DETECTIONS_PER_IMAGE
    write_text(path.with_name(STOCK_CONFIG_FILE), stock.dump(allow_unicode=True))
