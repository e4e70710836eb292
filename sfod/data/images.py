"""Finding and decoding image files."""

import math
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, UnidentifiedImageError
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from sfod.data.bit_depth import check_range, choose_range, sample_values, to_8_bits
from sfod.data.dataset import require
from sfod.errors import SfodError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 80_000_000
_ALWAYS_8_BITS = (".jpg", ".jpeg", ".bmp", ".webp")
_SAMPLED_FILES = 64


class UnreadableImage(SfodError):
    """A file that is missing, corrupt or too large."""


def list_files(folder: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Files at any depth, perhaps only those with one of the `suffixes`, sorted and without hidden
    ones. Follows links."""
    found: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = sorted(f for f in folders if real not in seen and not _hidden(f))
        if real not in seen:
            if suffixes is not None:
                names = [n for n in names if os.path.splitext(n)[1].lower() in suffixes]
            found += (Path(parent, name) for name in names if not _hidden(name))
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
        if not (isinstance(error, UnidentifiedImageError) and _is_tiff(path)):
            raise UnreadableImage(f"Cannot read the image {path}: {error}") from error
        height, width = _decode(path).shape[:2]  # Pillow lacks float and 32-bit colour
        exif = {}
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{path} is {width}×{height}; the limit is {MAX_PIXELS:,} pixels.")
    return (width, height) if exif.get(0x0112, 1) > 4 else (height, width)


def _is_tiff(path: str | Path) -> bool:
    return str(path).lower().endswith((".tif", ".tiff"))


def _decode(path: str | Path) -> np.ndarray:
    content = np.fromfile(path, np.uint8)
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
    pixels = cv2.imdecode(content, flags) if len(content) else None
    if pixels is None:
        raise UnreadableImage(f"Cannot read the image {path}: it is cut short or corrupt.")
    return pixels


def read_values(path: str | Path) -> np.ndarray:
    """[H, W] or [H, W, 3] BGR, upright, in the file's own number type."""
    image_size(path)
    return _decode(path)


def read_image(path: str | Path, pixel_range: Sequence[float] = ()) -> Tensor:
    """[3, H, W] uint8 RGB, upright, whatever the file's depth and channels.

    Args:
        pixel_range: the values that become 0 and 255 in an image of more than 8 bits. By default
            they are chosen from this image alone.
    """
    pixels = read_values(path)
    if pixels.dtype != np.uint8:
        pixels = to_8_bits(pixels, pixel_range or choose_range([pixels]))
    conversion = cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB
    return torch.from_numpy(cv2.cvtColor(pixels, conversion)).permute(2, 0, 1)


def pixel_range_of(files: Sequence[str], fixed: Sequence[float] = ()) -> list[float]:
    """One `pixel_range` for a whole data set: `fixed` if it is given, else one chosen from a
    sample of the files. It is empty if the sample holds 8-bit images only."""
    candidates = [file for file in files if not file.lower().endswith(_ALWAYS_8_BITS)]
    samples = []
    for file in candidates[:: math.ceil(len(candidates) / _SAMPLED_FILES) or 1]:
        with suppress(UnreadableImage):  # the loader reports these
            if not _is_8_bit_png(file) and (values := read_values(file)).dtype != np.uint8:
                samples.append(sample_values(values))
    if samples and fixed:
        check_range(samples, fixed)
    return list(fixed) or (choose_range(samples) if samples else [])


def _is_8_bit_png(path: str) -> bool:
    """From the header, since decoding a sample of large PNG files takes seconds."""
    if _is_tiff(path):
        return False
    image_size(path)
    with Image.open(path) as image:
        return image.format == "PNG" and ";16" not in str(image.tile)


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
    if image.is_floating_point() or image.is_cpu:
        return F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
    return resize(image.float(), size).round().to(image.dtype)  # CUDA has no kernel for integers


def to_model_channels(image: Tensor, image_format: str) -> Tensor:
    """An RGB image [3, H, W] as "RGB", "BGR", or "L" for one channel of luminance."""
    if image_format == "L":
        luminance = rgb_to_grayscale(image.float())
        return luminance if image.is_floating_point() else luminance.round().to(image.dtype)
    return image.flip(0) if image_format == "BGR" else image


def to_rgb(image: Tensor, image_format: str) -> Tensor:
    """The inverse of `to_model_channels`. Luminance is repeated three times."""
    if image_format == "L":
        return image.repeat(3, 1, 1)
    return image.flip(0) if image_format == "BGR" else image
