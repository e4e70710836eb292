"""For users who train sfod's meta-architectures under detectron2's trainer, or their own."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.checkpoint.class_names import class_names
from sfod.checkpoint.weights import Weights, read_weights
from sfod.config import with_recipe
from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.methods import Domains
from sfod.registry import ADAPTERS, enabled

logger = logging.getLogger(__name__)


def build_train_loader(cfg: CfgNode) -> Iterator[list[Input]]:
    """Endless batches for `MeanTeacherRCNN` and `DAFasterRCNN`.

    Each holds this process's share of `SOLVER.IMS_PER_BATCH` unlabelled images from `SFOD.TARGET`,
    after as many labelled ones from `DATASETS.TRAIN` if that names any.
    """
    cfg = with_recipe(cfg)
    _check(cfg)
    _check_pixel_range(cfg)
    sources = cfg.DATASETS.TRAIN
    domains = Domains.open(cfg, class_names(cfg, Weights(""), sources, required=bool(sources)))
    streams = (loader.training(cfg.SOLVER.IMS_PER_BATCH) for loader in domains.loaders)
    return (list(chain(*batches)) for batches in zip(*streams))


def _check_pixel_range(cfg: CfgNode) -> None:
    """The model reads images too, and sees only the config, so the range must stand there."""
    if cfg.SFOD.PIXEL_RANGE or not Path(cfg.MODEL.WEIGHTS).is_file():
        return
    if recorded := list(read_weights(cfg.MODEL.WEIGHTS).pixel_range):
        raise SfodError(
            f"{cfg.MODEL.WEIGHTS} was trained on images of more than 8 bits. Under your own "
            f"trainer, set SFOD.PIXEL_RANGE to its {recorded}."
        )


def _check(cfg: CfgNode) -> None:
    if cfg.MODEL.META_ARCHITECTURE in ADAPTERS:
        raise SfodError(
            f"{cfg.MODEL.META_ARCHITECTURE} cannot train on unlabelled images. Name it in "
            f"SFOD.DETECTOR, and set MODEL.META_ARCHITECTURE to MeanTeacherRCNN or DAFasterRCNN."
        )
    if not cfg.SFOD.TARGET:
        raise SfodError("There are no target images. Name unlabelled ones in SFOD.TARGET.")
    if cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size():
        raise SfodError("SOLVER.IMS_PER_BATCH must divide among the processes.")
    own_trainer_only = {
        "SFOD.METHOD": set(enabled(cfg.SFOD.METHOD)) - {"standard"},
        "SFOD.OPTIMIZER": cfg.SFOD.OPTIMIZER != "sgd",
        "SFOD.LR_FACTORS": set(cfg.SFOD.LR_FACTORS.values()) != {1},
        "SFOD.EPOCHS": cfg.SFOD.EPOCHS,
        "SFOD.LOSS_LR": cfg.SFOD.LOSS_LR,
        "SFOD.ACCUMULATE": cfg.SFOD.ACCUMULATE > 1,
        "SFOD.KEEP_PERIOD": cfg.SFOD.KEEP_PERIOD,
        "SFOD.PRECISION": cfg.SFOD.PRECISION in ("bfloat16", "float16"),
        "SFOD.TEACHERS": enabled(cfg.SFOD.TEACHERS),
        "SFOD.HOOKS": enabled(cfg.SFOD.HOOKS),
    }
    if keys := [key for key, given in own_trainer_only.items() if given]:
        logger.warning("Only `sfod train` applies %s. Your trainer decides those.", ", ".join(keys))
