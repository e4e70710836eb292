"""Decoding and encoding video files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from sfod.errors import SfodError
from sfod.files import atomic_write

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".3gp", ".h264", ".h265"),
)
_USUAL_RATE = Fraction(25)  # frames a second, where a file does not say


class DamagedVideo(SfodError):
    """A file that is cut short or corrupt, or that holds no picture."""


def is_video(file: str | Path) -> bool:
    """Whether a file has a video's suffix."""
    return str(file).lower().endswith(SUFFIXES)


@contextmanager
def _video_stream(path: Path) -> Iterator[Any]:
    try:
        # A playlist can pose as a video, and must not make FFmpeg open other files or the network.
        with (
            path.open("rb") as file,
            av.open(file, options={"protocol_whitelist": ""}) as container,
        ):
            if not container.streams.video:
                raise DamagedVideo(f"Cannot read the video {path}: it holds no picture.")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise DamagedVideo(f"Cannot read the video {path}: {error.strerror}.") from error


@dataclass
class Clip:
    """A video file, with its numbers of frames and key frames, and its frames a second."""

    path: Path
    frames: int
    key_frames: int
    rate: Fraction

    @classmethod
    def open(cls, path: Path) -> "Clip":
        """Count a file's frames, without decoding them."""
        with _video_stream(path) as stream:
            frames = key_frames = 0
            for packet in stream.container.demux(stream):
                if packet.is_corrupt:
                    raise DamagedVideo(f"Cannot read the video {path}: it is cut short or corrupt.")
                frames += packet.size > 0
                key_frames += packet.is_keyframe
            if not frames:
                raise DamagedVideo(f"Cannot read the video {path}: it holds no frame.")
            rate = stream.average_rate or _USUAL_RATE
            return cls(path, frames, key_frames, Fraction(rate.numerator, rate.denominator))

    def decode(
        self, only_key_frames: bool = False, wanted: Callable[[int], bool] = lambda number: True
    ) -> Iterator[tuple[int, float, Tensor]]:
        """The number, the second and the upright uint8 RGB image [3, H, W] of each `wanted` frame.

        With `only_key_frames`, the others are neither decoded nor numbered.
        """
        with _video_stream(self.path) as stream:
            stream.codec_context.thread_type = "AUTO"
            if only_key_frames:
                stream.codec_context.skip_frame = "NONKEY"
            start = float((stream.start_time or 0) * stream.time_base)
            for number, frame in enumerate(stream.container.decode(stream)):
                if wanted(number):
                    pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    second = number / self.rate if frame.time is None else frame.time - start
                    image = torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)
                    yield number, float(second), image


@contextmanager
def writing_video(path: Path, rate: Fraction) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that appends an RGB image [H, W, 3] to a new H.264 file."""
    with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(
            "h264", rate.limit_denominator(1001), options={"preset": "veryfast"}
        )

        def append(pixels: np.ndarray) -> None:
            if not (codec := stream.codec_context).is_open:  # players need even sides
                codec.height, codec.width = (side + side % 2 for side in pixels.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))

        yield append
        container.mux(stream.encode())
