"""Labels that are slow to read, kept as arrays in the user's cache folder."""

import hashlib
import logging
import sys
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from sfod.data.dataset import Frame
from sfod.files import atomic_write, cache_folder

logger = logging.getLogger(__name__)

_LAYOUT = 2  # raise it when a cached reader's output changes


def cached(key: str, sources: Iterable[Path], read: Callable[[], list[Frame]]) -> list[Frame]:
    """`read()`, or its stored result while `key` and the `sources` files are unchanged."""
    digest = hashlib.sha256(f"{_LAYOUT} {key}".encode())
    for source in sources:
        status = source.stat()
        stamp = (source.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(repr(stamp).encode())
    folder = cache_folder()
    path = folder / f"{digest.hexdigest()[:32]}.npz"
    try:
        return _load(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        frames = read()
    try:
        _save(path, frames)
    except OSError as error:
        logger.info("Not caching labels in %s: %s", folder, error)
    return frames


def _save(path: Path, frames: list[Frame]) -> None:
    vocabulary: dict[str, int] = {}
    codes = [vocabulary.setdefault(n, len(vocabulary)) for frame in frames for n in frame.names]
    with atomic_write(path) as file:
        np.savez(
            file,
            files=np.array([frame.file_name for frame in frames], str),
            ends=np.cumsum([len(frame.names) for frame in frames], dtype=int),
            boxes=np.concatenate([np.zeros((0, 4)), *(frame.boxes for frame in frames)]),
            kinds=np.concatenate([np.zeros(0, np.int8), *(frame.kinds for frame in frames)]),
            sizes=np.array([frame.size or (0, 0) for frame in frames], int),
            codes=np.array(codes, np.int32),
            vocabulary=np.array(list(vocabulary), str),
        )


def _load(path: Path) -> list[Frame]:
    with np.load(path) as stored:
        boxes, kinds, ends = stored["boxes"], stored["kinds"], stored["ends"].tolist()
        vocabulary = np.array([sys.intern(n) for n in stored["vocabulary"].tolist()], object)
        names = vocabulary[stored["codes"]].tolist()
        files = stored["files"].tolist()
        sizes = [tuple(size) if any(size) else None for size in stored["sizes"].tolist()]
        return [
            Frame(file, boxes[start:end], names[start:end], kinds[start:end], size=size)
            for file, size, start, end in zip(files, sizes, [0, *ends], ends)
        ]
