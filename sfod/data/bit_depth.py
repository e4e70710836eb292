"""Mapping images of more than 8 bits to the 0 to 255 that detectors take.

A file's number type does not tell which values its camera uses: 12-bit data comes in 16-bit
files, and a thermal camera fills a narrow band of its range. So the range is measured.
"""

from collections.abc import Sequence

import numpy as np

from sfod.errors import SfodError

# The value of white in floats, and in integers of 8, 10, 12, 14 and 16 bits.
_FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIER_PERCENT = 0.1  # at each end: dead and hot pixels
_VALUES_PER_IMAGE = 2**16
_MIN_GREY_LEVELS = 4


def sample_values(image: np.ndarray) -> np.ndarray:
    """Some of an image's finite values, evenly spread over it."""
    values = image.ravel()
    step = (len(values) // _VALUES_PER_IMAGE) | 1  # odd, so as not to follow the columns
    values = values[:: step + 2 if step % 3 == 0 else step]  # nor the channels
    return values[np.isfinite(values)]


def _pooled(images: Sequence[np.ndarray]) -> np.ndarray:
    if len({image.dtype.kind == "f" for image in images}) > 1:
        raise SfodError(
            "The images mix floats with integers of more than 8 bits, so no one pixel range fits "
            "them. Convert them to one type."
        )
    values = np.concatenate([sample_values(image) for image in images])
    return values if len(values) else np.zeros(1)


def _span(values: np.ndarray) -> list[float]:
    return np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]).tolist()


def choose_range(images: Sequence[np.ndarray]) -> list[float]:
    """The values that are to become 0 and 255.

    That is the full scale of the data's bit depth, if the data spans at least half of it.
    Otherwise it is the data's own span, without outliers.
    """
    values = _pooled(images)
    low, high = _span(values)
    if values.dtype == np.uint16 and not (values % 257).any():  # 8-bit data, saved with 16
        return [0.0, 65535.0]
    white = next((scale for scale in _FULL_SCALES if high <= scale), None)
    if white is not None and low >= 0 and (high - low >= white / 2 or high == low):
        return [0.0, float(white)]
    return [low, high if high > low else low + 1]


def check_range(images: Sequence[np.ndarray], pixel_range: Sequence[float]) -> None:
    """Refuse a range that would make these images blank."""
    (low, high), (black, white) = _span(_pooled(images)), pixel_range
    kept = min(high, white) - max(low, black)
    if high > low and (kept < (high - low) / 4 or 255 * kept / (white - black) < _MIN_GREY_LEVELS):
        raise SfodError(
            f"The images hold values from {low:g} to {high:g}, but the checkpoint or "
            f"SFOD.PIXEL_RANGE maps {black:g} to black and {white:g} to white.\nIf they come from "
            f'another camera, give its range, such as SFOD.PIXEL_RANGE "[{low:g}, {high:g}]".'
        )


def to_8_bits(image: np.ndarray, pixel_range: Sequence[float]) -> np.ndarray:
    """255 · (image - black) / (white - black), clipped and rounded. NaN becomes black."""
    black, white = pixel_range
    scaled = (image.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
