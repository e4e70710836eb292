"""The adapted detector in the form that its own library loads, without sfod."""

from pathlib import Path

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from sfod.checkpoint.weights import Weights
from sfod.files import write_text
from sfod.modeling.build import build_stock
from sfod.registry import BACKBONES

STOCK_CONFIG_FILE = "detectron2.yaml"


def library_result(cfg: CfgNode) -> Path | None:
    """Where a run leaves a Hugging Face or torchvision model. None for any other."""
    name = getattr(dict(META_ARCH_REGISTRY).get(cfg.SFOD.DETECTOR), "result", None)
    return Path(cfg.OUTPUT_DIR, name) if name else None


def write_for_own_library(cfg: CfgNode, weights: Weights) -> None:
    """Write that form. A LazyConfig needs none, and sfod's own layers and backbones have none."""
    if path := library_result(cfg):
        model = build_stock(cfg)
        model.load_state_dict(weights.state)
        model.save(path, weights.classes)
    elif not (cfg.SFOD.MODEL or weights.layers or cfg.MODEL.BACKBONE.NAME in BACKBONES):
        _write_stock_config(cfg, Path(weights.origin).absolute())


def _write_stock_config(cfg: CfgNode, weights: Path) -> None:
    stock = get_cfg()
    stock.MODEL, stock.INPUT = cfg.MODEL.clone(), cfg.INPUT.clone()
    stock.defrost()
    stock.MODEL.META_ARCHITECTURE, stock.MODEL.WEIGHTS = cfg.SFOD.DETECTOR, str(weights)
    stock.TEST.DETECTIONS_PER_IMAGE = cfg.TEST.DETECTIONS_PER_IMAGE
    write_text(weights.with_name(STOCK_CONFIG_FILE), stock.dump(allow_unicode=True))
