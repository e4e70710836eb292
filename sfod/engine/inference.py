"""Running a model over images, and scoring it. Always in float32, as stock detectron2 would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.data.classes import Labels
from sfod.data.loader import Input, Loader, batched
from sfod.data.video import Clip
from sfod.evaluation import SCORERS
from sfod.progress import track

Predictor = Callable[[list[Input]], Sequence[dict[str, Any]]]
Output = tuple[Input, dict[str, Any]]


def _batch_size(cfg: CfgNode) -> int:
    pixels = cfg.INPUT.MIN_SIZE_TEST**2 or 2**20
    # On a CPU, batches past the caches' size are slower.
    budget = 2**19 if cfg.MODEL.DEVICE == "cpu" else 2**22
    return min(max(budget // pixels, 1), 64)


def _loader(cfg: CfgNode, predictor: Predictor, files: Sequence[str]) -> Loader:
    """Of images at the test size, or as they are for a model that resizes them in its own way."""
    if getattr(predictor, "resizes_images", False):
        cfg = cfg.clone()
        cfg.merge_from_list(["INPUT.MIN_SIZE_TEST", 0])
    return Loader(cfg, files)


def _predict(predictor: Predictor, batches: Iterable[list[Input]]) -> Iterator[Output]:
    for batch in batches:
        with torch.no_grad():
            predicted = predictor(batch)
        yield from zip(batch, predicted)


def outputs(
    cfg: CfgNode, predictor: Predictor, files: Sequence[str], purpose: str
) -> Iterator[Output]:
    """Each input of this process's share of `files`, with the predictor's output."""
    share = range(comm.get_rank(), len(files), comm.get_world_size())
    size = getattr(predictor, "batch_size", _batch_size(cfg))
    # A model whose outputs depend on their batch says how many images it wants together.
    loader, companions = _loader(cfg, predictor, files), getattr(predictor, "companions", 0)
    batches = loader.at_random(share, companions) if companions else loader.in_order(share, size)
    return track(_predict(predictor, batches), purpose, len(share))


def video_outputs(cfg: CfgNode, predictor: Predictor, clip: Clip) -> Iterator[Output]:
    """The same for each frame. An input has its `frame`, `second` and `original` RGB image."""
    loader = _loader(cfg, predictor, [])
    records = (
        loader.as_input(image)[0] | {"frame": number, "second": round(second, 3), "original": image}
        for number, second, image in clip.decode()
    )
    batches = batched(records, _batch_size(cfg))
    return track(_predict(predictor, batches), clip.path.name, clip.frames)


def collect[T](
    cfg: CfgNode,
    predictor: Predictor,
    files: Sequence[str],
    purpose: str,
    keep: Callable[[int, dict[str, Any]], T],
) -> list[T]:
    """What `keep` makes of each file's index and output, in order and from all processes."""
    own = [
        (record["index"], keep(record["index"], output))
        for record, output in outputs(cfg, predictor, files, purpose)
    ]
    gathered = sorted(chain.from_iterable(comm.all_gather(own)), key=lambda pair: pair[0])
    return [kept for _, kept in gathered]


def digests(cfg: CfgNode, predictor: Predictor, labels: Labels, purpose: str) -> list[Any]:
    """What the task's scorer needs of each frame."""
    scorer, frames = SCORERS[labels.dataset.task](labels), labels.frames
    files = [frame.file_name for frame in frames]
    return collect(cfg, predictor, files, purpose, lambda i, x: scorer.digest(frames[i], x))


def score(cfg: CfgNode, predictor: Predictor, labels: Labels, purpose: str) -> dict[str, Any]:
    """The task's figures over every frame, each counted once whatever the number of processes."""
    return SCORERS[labels.dataset.task](labels).score(digests(cfg, predictor, labels, purpose))
