"""Views: what the student sees in place of the plain image. They run on the model's device."""

from collections.abc import Callable, Iterable, Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torchvision.transforms import v2

from sfod.data.images import resize
from sfod.registry import VIEWS

Crop = tuple[int, int, int, int]  # x1, y1, x2, y2
CONFIDENT_SCORE = 0.5
_MIN_BAND_PIXELS = 160


class View(nn.Module):
    """Maps one image, [3, H, W] RGB in 0 to 1, to another.

    The result may have any size, and is taken to show the same scene edge to edge. A view that
    shows only a part returns `(image, crop)`, with the crop in its input's pixels. A plain
    function of the image serves as a view too.
    """

    def __init__(self) -> None:
        super().__init__()

    def prepare(self, images: Callable[[], Iterable[Tensor]]) -> None:
        """Called once before training. `images()` yields a sample of the training images."""

    def observe(self, images: Sequence[Tensor]) -> None:
        """Called with each plain batch before its images go through."""

    def aim(self, detections: Sequence[Instances]) -> None:
        """Called after `observe` with the batch's fixed pseudo-labels, if it has any."""


def chance(p: float) -> bool:
    """True with probability `p`."""
    return float(torch.rand(())) < p


def uniform(low: float, high: float) -> float:
    """A random number between the two."""
    return low + (high - low) * float(torch.rand(()))


@VIEWS.register()
def color_jitter(
    image: Tensor,
    p: float = 0.8,
    brightness: float = 0.4,
    contrast: float = 0.4,
    saturation: float = 0.4,
    hue: float = 0.0,
) -> Tensor:
    """Random brightness, contrast, saturation and hue."""
    return v2.ColorJitter(brightness, contrast, saturation, hue)(image) if chance(p) else image


@VIEWS.register()
def grayscale(image: Tensor, p: float = 0.2) -> Tensor:
    """No colour."""
    return v2.functional.rgb_to_grayscale(image, 3) if chance(p) else image


@VIEWS.register()
def blur(image: Tensor, p: float = 0.5, sigma: Sequence[float] = (0.1, 2.0)) -> Tensor:
    """Gaussian blur with a radius from the range `sigma`, in pixels."""
    if not chance(p):
        return image
    radius = uniform(*sigma)
    size = 2 * min(round(2.5 * radius), min(image.shape[1:]) - 1) + 1
    for kernel in ([size, 1], [1, size]):
        image = v2.functional.gaussian_blur(image, kernel, [radius])
    return image


@VIEWS.register()
def noise(image: Tensor, std: float = 0.02) -> Tensor:
    """Gaussian noise of a random strength up to `std`."""
    return (image + torch.randn_like(image) * uniform(0, std)).clamp(0, 1)


@VIEWS.register()
def erase(image: Tensor, p: float = 0.5, area: Sequence[float] = (0.02, 0.1)) -> Tensor:
    """One rectangle of noise, covering a fraction of the image from the range `area`."""
    if not chance(p):
        return image
    x1, y1, x2, y2 = _random_crop(image, uniform(*area), aspect=2 ** uniform(-1, 1))
    image = image.clone()
    image[:, y1:y2, x1:x2].uniform_()
    return image


@VIEWS.register()
def crop(image: Tensor, area: Sequence[float] = (0.25, 0.5)) -> tuple[Tensor, Crop]:
    """A fraction of the image from the range `area`, enlarged to the image's size."""
    box = x1, y1, x2, y2 = _random_crop(image, uniform(*area))
    return resize(image[:, y1:y2, x1:x2], (image.shape[1], image.shape[2])), box


@VIEWS.register()
def rand_augment(image: Tensor, operations: int = 3, magnitude: int = 2) -> Tensor:
    """RandAugment. It shifts and turns the image, so it is for classification only."""
    pixels = v2.functional.to_dtype(image.clamp(0, 1), torch.uint8, scale=True)
    return v2.RandAugment(operations, magnitude)(pixels) / 255


@VIEWS.register("rescale")
class Rescale(View):
    """Each batch at a random fraction of its size, from the range `scale`.

    A teacher that sees objects larger than its student does knows more about them.
    """

    def __init__(self, scale: Sequence[float] = (0.6, 1.0)) -> None:
        super().__init__()
        self.low, self.high = scale
        if not 0 < self.low <= self.high:
            raise ValueError("scale must be a positive range, such as [0.6, 1.0]")
        self.factor = self.high

    def observe(self, images: Sequence[Tensor]) -> None:
        self.factor = uniform(self.low, self.high)  # one for the batch, which saves padding

    def forward(self, image: Tensor) -> Tensor:
        height, width = (max(round(side * self.factor), 1) for side in image.shape[1:])
        return resize(image, (height, width))


@VIEWS.register("focus")
class Focus(View):
    """Crops each image to the horizontal band that holds its fixed pseudo-labels, so that training
    is not spent on sky and road. Without such labels it does nothing. List it before other crops.

    The band's height is 1.2 times the mean extent of the batch's confident boxes, and at least the
    fraction `least` of the image. It is also at least 160 pixels, since a thinner band is mostly
    border to the backbone, and training on it costs AP.
    """

    def __init__(self, least: float = 0.5) -> None:
        super().__init__()
        self.least = least
        self._bands: list[tuple[float, float]] = []  # top and height, as fractions of the image

    def aim(self, detections: Sequence[Instances]) -> None:
        spans, centres = [], []
        for found in detections:
            rows, weights = found.pred_boxes.tensor[:, 1::2] / found.image_size[0], found.scores**2
            confident = rows[found.scores >= CONFIDENT_SCORE]
            spans.append(1.2 * float(confident.max() - confident.min()) if len(confident) else 0.0)
            centres.append(
                float(weights @ rows.mean(dim=1) / weights.sum()) if len(rows) else uniform(0, 1)
            )
        shortest = min(found.image_size[0] for found in detections)
        height = min(max(sum(spans) / len(spans), self.least, _MIN_BAND_PIXELS / shortest), 1)
        tops = (centre - height / 2 + uniform(-0.1, 0.1) for centre in centres)
        self._bands = [(min(max(top, 0), 1 - height), height) for top in tops]

    def forward(self, image: Tensor) -> Tensor | tuple[Tensor, Crop]:
        if not self._bands:
            return image
        top, height = (int(share * image.shape[1]) for share in self._bands.pop(0))
        bottom = top + max(height, 1)
        return image[:, top:bottom], (0, top, image.shape[2], bottom)


def _random_crop(image: Tensor, area: float, aspect: float = 1.0) -> Crop:
    height, width = image.shape[1:]
    h = min(max(round(height * (area * aspect) ** 0.5), 1), height)
    w = min(max(round(width * (area / aspect) ** 0.5), 1), width)
    y, x = int(torch.randint(height - h + 1, ())), int(torch.randint(width - w + 1, ()))
    return x, y, x + w, y + h
