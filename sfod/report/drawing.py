"""Pictures of predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from sfod.evaluation import Detections

SHOWN_SCORE = 0.5
_PALETTE = (
    np.array([colormaps["tab20"](i)[:3] for i in [*range(0, 20, 2), *range(1, 20, 2)]]) * 255
).astype(np.uint8)


def to_picture(image: Tensor) -> Image.Image:
    """[3, H, W] RGB from 0 to 255."""
    return Image.fromarray(image.byte().permute(1, 2, 0).cpu().contiguous().numpy())


def draw_boxes(
    image: Tensor, found: Detections, classes: Sequence[str], width: int | None = None
) -> Image.Image:
    """The image, at `width` if given, with the detections from SHOWN_SCORE up."""
    picture = to_picture(image)
    scale = (width or picture.width) / picture.width
    picture = picture.resize((round(picture.width * scale), max(round(picture.height * scale), 1)))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(picture.width // 60, 10))
    for box, score, label in sorted(zip(*found), key=lambda detection: detection[1]):
        if score >= SHOWN_SCORE:
            corners, colour = (box * scale).tolist(), tuple(_PALETTE[label % 20].tolist())
            pen.rectangle(corners, outline=colour, width=max(picture.width // 400, 2))
            text = classes[label] if score == 1 else f"{classes[label]}: {score:.0%}"
            place = (corners[0], max(corners[1] - getattr(font, "size", 10) - 2, 0))
            pen.rectangle(pen.textbbox(place, text, font), fill=colour)
            pen.text(place, text, "black" if sum(colour) > 400 else "white", font)
    return picture


def draw_output(
    image: Tensor, output: Mapping[str, Any], classes: Sequence[str], width: int | None = None
) -> Image.Image:
    """The image with any task's output on it."""
    if "instances" in output:
        return draw_boxes(image, Detections.of(output), classes, width)
    if "logits" in output:
        score, label = output["logits"].softmax(dim=0).max(dim=0)
        whole = np.array([[0, 0, image.shape[2] - 1, image.shape[1] - 1]])
        shown = Detections(whole, np.array([1]), np.array([0]))
        return draw_boxes(image, shown, [f"{classes[int(label)]}: {float(score):.0%}"], width)
    colours = _PALETTE[output["sem_seg"].max(dim=0).indices.cpu().numpy() % 20]
    picture = Image.blend(to_picture(image), Image.fromarray(colours), 0.5)
    picture.thumbnail((width or picture.width, picture.height))
    return picture
