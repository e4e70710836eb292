"""Folders that mix stills and videos, and the frames that are sampled from the videos."""

import hashlib
import json
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from detectron2.utils import comm
from torchvision.transforms.v2.functional import to_pil_image

from sfod.data import images
from sfod.data.duplicates import Gallery, thumbnail
from sfod.data.video import Clip, DamagedVideo, is_video
from sfod.errors import SfodError, some
from sfod.files import read_json, write_text
from sfod.progress import track

logger = logging.getLogger(__name__)

MAX_FRAMES = 1500  # sampled from all of a run's videos together
_STRETCHES = 25  # into which the footage is divided, unless it has more clips than that
_REMEMBERED = 16  # of a clip's latest sampled frames, with which a new one is compared
_INDEX_FILE = "frames.json"


def list_footage(path: Path) -> list[Path]:
    """The stills and videos in a folder, or the one that `path` is. Other files are named."""
    found = images.list_files(path) if path.is_dir() else [path]
    usable = [file for file in found if file.suffix.lower() in images.SUFFIXES or is_video(file)]
    if not usable:
        raise SfodError(
            f"No images or videos in {path.absolute()}. Looked for {', '.join(images.SUFFIXES)}, "
            f"and videos such as .mp4."
        )
    if others := sorted(set(found) - set(usable)):
        names = some(file.relative_to(path) for file in others)
        logger.warning("Passing over files in %s that are no images or videos: %s.", path, names)
    return usable


def open_clips(paths: Sequence[Path]) -> list[Clip]:
    """The videos that can be opened. The others are named."""
    clips = []
    for path in paths:
        try:
            clips.append(Clip.open(path))
        except DamagedVideo as error:
            logger.warning("%s Skipping it.", error)
    return clips


def sample_frames(videos: Sequence[Path], folder: Path) -> dict[str, str]:
    """Write frames from across the `videos` into `folder`, unless an earlier call has.

    Returns:
        Each frame's file, with the name of the stretch of footage that it is from.
    """
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in videos]
    folder = folder / hashlib.sha256(repr(stamps).encode()).hexdigest()[:8]
    if comm.is_main_process() and not (folder / _INDEX_FILE).exists():
        write_text(folder / _INDEX_FILE, json.dumps(_sample_clips(open_clips(videos), folder)))
    comm.synchronize()
    return {str(folder / name): x for name, x in read_json(folder / _INDEX_FILE).items()}


def _sample_clips(clips: Sequence[Clip], folder: Path) -> dict[str, str]:
    total = sum(clip.frames for clip in clips)
    stretches: dict[str, str] = {}
    for index, clip in enumerate(clips):
        own = folder / str(index)
        own.mkdir(parents=True, exist_ok=True)
        try:
            sampled = dict(_sample_clip(clip, clip.frames / total, own))
        except DamagedVideo as error:
            logger.warning("%s Skipping it.", error)
            shutil.rmtree(own)
            continue
        logger.info("Sampled %d of the %d frames of %s.", len(sampled), clip.frames, clip.path)
        stretches |= {f"{index}/{name}": f"{index}/{x}" for name, x in sampled.items()}
    return stretches


def _sample_clip(clip: Clip, share: float, folder: Path) -> Iterator[tuple[str, int]]:
    """Write evenly spaced frames of a clip that is the fraction `share` of all footage, without
    near-duplicates. Yields each file's name and the number of its stretch."""
    count, stretches = math.ceil(MAX_FRAMES * share), math.ceil(_STRETCHES * share)
    only_key_frames = clip.key_frames >= count / 4 and clip.frames >= 10 * count  # far faster
    decoded = clip.key_frames if only_key_frames else clip.frames
    wanted = {place * decoded // count for place in range(count)}
    recent = Gallery(_REMEMBERED)
    frames = clip.decode(only_key_frames, wanted.__contains__)
    for number, second, image in track(frames, f"Reading {clip.path.name}", len(wanted)):
        if (cells := thumbnail(image)) not in recent:
            recent.add(cells)
            name = f"{clip.path.stem[:100]}_{second:010.3f}s.jpg"
            to_pil_image(image).save(folder / name, quality=95)
            yield name, number * stretches // decoded
