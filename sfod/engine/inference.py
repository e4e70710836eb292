"""Running a model over images, and scoring it. Always in float32, as stock detectron2 would."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.data.classes import Labels
from sfod.data.loader import Input, Loader
from sfod.evaluation import SCORERS
from sfod.progress import track

Predictor = Callable[[list[Input]], Sequence[dict[str, Any]]]


def outputs(
    cfg: CfgNode, predictor: Predictor, files: Sequence[str], purpose: str
) -> Iterator[tuple[Input, dict[str, Any]]]:
    """Each input of this process's share of `files`, with the predictor's output."""
    share = range(comm.get_rank(), len(files), comm.get_world_size())
    pixels = cfg.INPUT.MIN_SIZE_TEST**2 or 2**20
    # On a CPU, batches past the caches' size are slower.
    budget = 2**19 if cfg.MODEL.DEVICE == "cpu" else 2**22
    size = getattr(predictor, "batch_size", min(max(budget // pixels, 1), 64))
    # A model whose outputs depend on their batch says how many images it wants together.
    loader, companions = Loader(cfg, files), getattr(predictor, "companions", 0)
    batches = loader.at_random(share, companions) if companions else loader.in_order(share, size)

    def run() -> Iterator[tuple[Input, dict[str, Any]]]:
        for batch in batches:
            with torch.no_grad():
                predicted = predictor(batch)
            yield from zip(batch, predicted)

    return track(run(), purpose, len(share))


def score(cfg: CfgNode, predictor: Predictor, labels: Labels, purpose: str) -> dict[str, Any]:
    """The task's figures over every frame, each counted once whatever the number of processes."""
    scorer = SCORERS[labels.dataset.task](labels)
    digests = [
        (record["index"], scorer.digest(labels.frames[record["index"]], output))
        for record, output in outputs(cfg, predictor, [f.file_name for f in labels.frames], purpose)
    ]
    gathered = sorted(chain.from_iterable(comm.all_gather(digests)), key=lambda pair: pair[0])
    return scorer.score([digest for _, digest in gathered])
