"""Batches of detectron2 inputs.

What a training step sees depends only on the seed and the step, so a resumed run sees the same.
Decoding releases the GIL, so the workers are threads and share one copy of the labels.
"""

import itertools
import logging
import os
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate, count, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from torch import Tensor

from sfod.data.catalog import target_files
from sfod.data.classes import Labels
from sfod.data.dataset import OBJECT
from sfod.data.footage import sample_frames
from sfod.data.images import (
    UnreadableImage,
    image_size,
    pixel_range_of,
    read_image,
    resize,
    to_model_channels,
)
from sfod.data.video import is_video
from sfod.errors import SfodError, some
from sfod.progress import track

logger = logging.getLogger(__name__)

Input = dict[str, Any]


def image_format(cfg: CfgNode) -> str:
    """The channels that the model takes: "RGB", "BGR", or "L" if it has only one."""
    return "L" if len(cfg.MODEL.PIXEL_MEAN) == 1 else cfg.INPUT.FORMAT


class Loader:
    """Images from `files` alone, resized and flipped as `cfg.INPUT` says.

    Attributes:
        skipped: unreadable files that training has passed over.
        groups: indices into `files`. Each training batch takes equally many from each group.
        stretches: for each file that is a frame of a video, the stretch of footage that it is from.
        rank, world: this process's place among those that share the images.
        pixel_range: the values that become 0 and 255 in images of more than 8 bits.
    """

    def __init__(
        self,
        cfg: CfgNode,
        files: Sequence[str],
        stream: int = 0,
        pixel_range: list[float] | None = None,
    ) -> None:
        self.cfg = cfg
        self.files, self.input, self.image_format = files, cfg.INPUT, image_format(cfg)
        if pixel_range is None:
            pixel_range = pixel_range_of(files, cfg.SFOD.PIXEL_RANGE)
        self.pixel_range = pixel_range
        self.seed = (max(cfg.SEED, 0), stream)
        self.workers = max(cfg.DATALOADER.NUM_WORKERS, 1)
        self.skipped: set[str] = set()
        self.groups: list[Sequence[int]] = [range(len(files))]
        self.stretches: Mapping[str, str] = {}
        self.rank, self.world = comm.get_rank(), comm.get_world_size()
        self._parts = cfg.SFOD.ACCUMULATE

    def __len__(self) -> int:
        return len(self.files)

    def load(self, index: int, random: np.random.Generator | None = None) -> Input:
        """One input: as at test time, or with `random` at a training size and perhaps flipped."""
        record, flips = self.as_input(read_image(self.files[index], self.pixel_range), random)
        return self._label(record | {"file_name": self.files[index], "index": index}, flips)

    def as_input(
        self, image: Tensor, random: np.random.Generator | None = None
    ) -> tuple[Input, list[int]]:
        """An RGB image [3, H, W] as `load` gives it, and the axes along which it was flipped."""
        height, width = image.shape[1:]
        short, longest, flips = self.input.MIN_SIZE_TEST, self.input.MAX_SIZE_TEST, []
        if random is not None:
            sizes, longest = self.input.MIN_SIZE_TRAIN, self.input.MAX_SIZE_TRAIN
            ranged = self.input.MIN_SIZE_TRAIN_SAMPLING == "range"
            short = random.integers(min(sizes), max(sizes) + 1) if ranged else random.choice(sizes)
            if self.input.RANDOM_FLIP != "none" and random.random() < 0.5:
                flips = [-1 if self.input.RANDOM_FLIP == "horizontal" else -2]
        scale = min(short / min(height, width), longest / max(height, width)) if short else 1
        image = resize(image, (max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)))
        image = to_model_channels(image, self.image_format)
        image = image.flip(flips) if flips else image
        return {"height": height, "width": width, "image": image}, flips

    def _label(self, record: Input, flips: list[int]) -> Input:
        return record

    def _load_or_skip(self, index: int, seed: Sequence[int] | None = None) -> Input | None:
        if self.files[index] in self.skipped:
            return None
        try:
            return self.load(index, None if seed is None else np.random.default_rng(seed))
        except UnreadableImage as error:
            self.skipped.add(self.files[index])
            logger.log(logging.WARNING if len(self.skipped) <= 3 else logging.INFO, "%s", error)
            return None

    def _load_or_next(
        self, index: int, seed: Sequence[int] | None = None, group: Sequence[int] = ()
    ) -> Input:
        """`load`, with the next readable image of `group`, by default of all, standing in for one
        that is not."""
        if record := self._load_or_skip(index, seed):
            return record
        group = group or range(len(self))
        start = group.index(index)
        for offset in range(1, len(group)):
            if record := self._load_or_skip(group[(start + offset) % len(group)], seed):
                return record
        raise SfodError(
            f"None of the {len(group)} images can be read, such as {self.files[index]}."
        )

    def training(self, batch_size: int, start: int = 0) -> Iterator[list[Input]]:
        """This process's share of each step's images, from step `start` on, without end."""

        def load(position: int) -> Input:
            # Groups take turns, each giving one image to every process and accumulated part.
            turn, place = divmod(position, self.world * self._parts)
            turn, which = divmod(turn, len(self.groups))
            group = self.groups[which]
            epoch, offset = divmod(turn * self.world * self._parts + place, len(group))
            index = group[_shuffled(len(group), (*self.seed, epoch, which))[offset]]
            return self._load_or_next(index, (*self.seed, epoch, offset, 1 + which), group)

        positions = count(start * batch_size + self.rank, self.world)
        return batched(self._ahead(load, positions, batch_size), batch_size // self.world)

    @property
    def order(self) -> list[int]:
        """The indices in a random order that the seed fixes."""
        return _shuffled(len(self), (*self.seed, 0))

    def calibration_batches(self, images: int, batch_size: int) -> Iterator[list[Input]]:
        """This process's share of the first `images` in `order`, at test size; at least one."""
        share = self.order[self.rank : images : self.world] or self.order[:1]
        return batched(self._ahead(self._load_or_next, share, batch_size), batch_size)

    def readable(self, indices: Sequence[int], batch_size: int) -> Iterator[list[Input]]:
        """This process's share of the images, at test size, without those that cannot be read."""
        records = self._ahead(self._load_or_skip, indices[self.rank :: self.world], batch_size)
        return batched(filter(None, records), batch_size)

    def map[R](
        self,
        function: Callable[[list[Input]], Iterable[R]],
        indices: Sequence[int],
        batch_size: int,
        purpose: str,
    ) -> Iterator[dict[int, R]]:
        """`function`'s result for each readable image, by index and in order, a few at a time.

        The processes share the work, and each of them gets every result.
        """
        records = self._ahead(self._load_or_skip, indices[self.rank :: self.world], batch_size)
        size = batch_size * self.world
        for start in track(range(0, len(indices), size), purpose):
            batch = list(filter(None, islice(records, batch_size)))
            own = dict(zip([x["index"] for x in batch], function(batch))) if batch else {}
            found = ChainMap(*comm.all_gather(own))
            yield {index: found[index] for index in indices[start : start + size] if index in found}

    def at_random(self, indices: Sequence[int], batch_size: int) -> Iterator[list[Input]]:
        """The images at test size, in a fixed random order. An unreadable image is an error."""
        order = [indices[i] for i in _shuffled(len(indices), (0,))]
        return batched(self._ahead(self.load, order, batch_size), batch_size)

    def in_order(self, indices: Iterable[int], batch_size: int) -> Iterator[list[Input]]:
        """The images at test size, batched only while their sizes match, so none is padded more
        than it would be alone. An unreadable image is an error."""
        batch: list[Input] = []
        for record in self._ahead(self.load, indices, batch_size):
            if batch and (
                len(batch) == batch_size or batch[0]["image"].shape != record["image"].shape
            ):
                yield batch
                batch = []
            batch.append(record)
        if batch:
            yield batch

    def _ahead[T, R](
        self, load: Callable[[T], R], jobs: Iterable[T], batch_size: int
    ) -> Iterator[R]:
        """`map(load, jobs)`, with threads working two batches ahead."""
        pending: deque[Future[R]] = deque()
        with ThreadPoolExecutor(self.workers) as pool:
            for job in jobs:
                pending.append(pool.submit(load, job))
                if len(pending) > max(2 * batch_size, self.workers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()


def open_target(cfg: CfgNode) -> Loader:
    """The images of `SFOD.TARGET`. Its videos' frames are written into the output folder."""
    frames = Path(cfg.OUTPUT_DIR, "sampled_frames").absolute()
    named = (file for name in cfg.SFOD.TARGET for file in target_files(name, cfg.SFOD.DATASETS))
    # The output folder may lie among the images, and a resumed run must not take up its own frames.
    files = [file for file in named if not file.startswith(f"{frames}{os.sep}")]
    videos = [Path(file) for file in files if is_video(file)]
    stretches = sample_frames(videos, frames) if videos else {}
    target = Loader(cfg, [*(file for file in files if not is_video(file)), *stretches])
    if not len(target):
        raise SfodError(f"No image can be read from {some(cfg.SFOD.TARGET)}.")
    target.stretches = stretches
    return target


class LabeledLoader(Loader):
    """Source images with `instances`, `sem_seg` or `label`, and their data set's index as `domain`.

    Class -1 marks a region to ignore.
    """

    def __init__(self, cfg: CfgNode, datasets: Sequence[Labels]) -> None:
        self.datasets = datasets
        self.frames = [(i, frame) for i, labels in enumerate(datasets) for frame in labels.frames]
        super().__init__(cfg, [frame.file_name for _, frame in self.frames], stream=1)
        if cfg.SFOD.EQUAL_DOMAINS:
            ends = accumulate((len(labels.frames) for labels in datasets), initial=0)
            self.groups = [range(start, end) for start, end in pairwise(ends)]

    def _label(self, record: Input, flips: list[int]) -> Input:
        record["domain"], frame = self.frames[record["index"]]
        labels = self.datasets[record["domain"]]
        size = tuple(record["image"].shape[1:])
        if labels.dataset.task == "classification":
            return record | {"label": labels.label(frame)}
        if labels.dataset.task == "segmentation":
            mask = torch.from_numpy(labels.mask(frame))[None, None].float()
            mask = F.interpolate(mask, size, mode="nearest-exact")[0, 0].long()
            return record | {"sem_seg": mask.flip(flips)}
        corners, classes, kinds = labels.boxes(frame)
        whole = (record["height"], record["width"])
        boxes = _moved(Boxes(torch.tensor(corners, dtype=torch.float32)), whole, size, flips)
        classes = np.where(kinds == OBJECT, classes, -1)
        instances = Instances(size, gt_boxes=boxes, gt_classes=torch.from_numpy(classes))
        return record | {"instances": instances[boxes.nonempty()]}

    def as_detections(self, index: int) -> Instances:
        """An image's true boxes as detections of score 1, in the file's pixels."""
        domain, frame = self.frames[index]
        corners, classes, kinds = self.datasets[domain].boxes(frame)
        return Instances(
            image_size(frame.file_name),
            pred_boxes=Boxes(torch.tensor(corners, dtype=torch.float32)),
            scores=torch.ones(len(classes)),
            pred_classes=torch.from_numpy(np.where(kinds == OBJECT, classes, -1)).long(),
        )


class Draw(NamedTuple):
    """One showing of an image to the student: its file, its boxes, and whether those are true."""

    file: str
    detections: Instances
    true_labels: bool = False


class PseudoLabeledLoader(Loader):
    """The `draws` from a target's images, each with its `detections` and `true_labels`."""

    def __init__(self, target: Loader, draws: Sequence[Draw]) -> None:
        super().__init__(target.cfg, [draw.file for draw in draws], pixel_range=target.pixel_range)
        self.skipped, self.draws = target.skipped, draws

    def _label(self, record: Input, flips: list[int]) -> Input:
        draw, size = self.draws[record["index"]], tuple(record["image"].shape[1:])
        detections = fit_to(draw.detections, size, flips)
        return record | {"detections": detections, "true_labels": draw.true_labels}


def _moved(boxes: Boxes, old: Sequence[int], new: Any, flips: Sequence[int]) -> Boxes:
    boxes = boxes.clone()
    boxes.scale(new[1] / old[1], new[0] / old[0])
    boxes.clip(new)
    for axis in flips:
        near, far = (0, 2) if axis == -1 else (1, 3)
        boxes.tensor[:, [near, far]] = new[axis] - boxes.tensor[:, [far, near]]
    return boxes


def fit_to(found: Instances, size: Any, flips: Sequence[int]) -> Instances:
    """Detections on their image at another `size`, flipped along the axes -1 and -2 in `flips`."""
    boxes = _moved(found.pred_boxes, found.image_size, size, flips)
    moved = Instances(size, pred_boxes=boxes, scores=found.scores, pred_classes=found.pred_classes)
    return moved[boxes.nonempty()]


@lru_cache(maxsize=32)
def _shuffled(length: int, seed: tuple[int, ...]) -> list[int]:
    return np.random.default_rng(seed).permutation(length).tolist()


def batched[T](records: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` records; the last may be shorter."""
    return map(list, itertools.batched(records, size))
