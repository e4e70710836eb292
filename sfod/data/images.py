"""Finding and decoding image files."""

import os
from collections.abc import Collection
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sfod.data.dataset import require
from sfod.errors import SfodError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 80_000_000


class UnreadableImage(SfodError):
    """A file that is missing, corrupt or too large."""


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Files at any depth with one of the suffixes, sorted, without hidden ones. Follows links."""
    found: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = sorted(f for f in folders if real not in seen and not _hidden(f))
        if real not in seen:
            wanted = (n for n in names if os.path.splitext(n)[1].lower() in suffixes)
            found += (Path(parent, name) for name in wanted if not _hidden(name))
        seen.add(real)
    return sorted(found, key=str)


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_images(folder: Path) -> list[Path]:
    """The images in a folder, which must hold at least one."""
    require(folder, "the image folder")
    found = [folder] if folder.suffix.lower() in SUFFIXES and folder.is_file() else []
    found = found or list_files(folder, SUFFIXES)
    if not found:
        raise SfodError(f"No images in {folder.absolute()}. Looked for {', '.join(SUFFIXES)}.")
    return found


def image_size(path: str | Path) -> tuple[int, int]:
    """Height and width as displayed, from the file's header."""
    try:
        with Image.open(path) as image:
            width, height = image.size
            # PNG would decode every pixel to look for a late EXIF block.
            exif = {} if image.format == "PNG" and "exif" not in image.info else image.getexif()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"Cannot read the image {path}: {error}") from error
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{path} is {width}×{height}; the limit is {MAX_PIXELS:,} pixels.")
    return (width, height) if exif.get(0x0112, 1) > 4 else (height, width)


def read_image(path: str | Path) -> Tensor:
    """[3, H, W] uint8 RGB, upright, whatever the file's depth and channels."""
    image_size(path)
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise UnreadableImage(f"Cannot read the image {path}: it is cut short or corrupt.")
    return torch.from_numpy(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)).permute(2, 0, 1)


def read_mask(path: str | Path) -> np.ndarray:
    """[H, W] integer values of a grey, 16-bit or palette image."""
    try:
        with Image.open(path) as image:
            values = np.array(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"Cannot read the mask {path}: {error}") from error
    if values.ndim == 3 and (values[..., :3] != values[..., :1]).any():
        raise SfodError(f"{path} is a colour picture. A mask holds one class number a pixel.")
    return (values[..., 0] if values.ndim == 3 else values).astype(np.int32)


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """[C, H, W] at a new size, by the antialiased bilinear filter that detectron2 uses."""
    if tuple(image.shape[1:]) == tuple(size):
        return image
    return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
