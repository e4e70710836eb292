"""Applying a config's views to a batch, and keeping track of what each image then shows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from sfod.data.images import to_model_channels, to_rgb
from sfod.data.views import View
from sfod.registry import VIEWS, enabled


class Views(nn.Module):
    """Views in order, between a model's pixels and the RGB in 0 to 1 that views work on."""

    def __init__(self, config: Mapping[str, Any], image_format: str, batch_size: int) -> None:
        super().__init__()
        self.image_format = image_format
        self.steps = {
            name: VIEWS.build(name, arguments, batch_size=batch_size)
            for name, arguments in enabled(config).items()
        }
        self.stateful = nn.ModuleList(v for v in self.steps.values() if isinstance(v, nn.Module))

    def to_rgb(self, image: Tensor) -> Tensor:
        """From the model's pixels to a view's."""
        return to_rgb(image, self.image_format) / 255

    def from_rgb(self, image: Tensor) -> Tensor:
        """The inverse of `to_rgb`."""
        return to_model_channels(image, self.image_format) * 255

    def prepare(self, images: Callable[[], Iterable[Tensor]]) -> None:
        """Let each view look at a sample of the images."""
        for view in self.stateful:
            if isinstance(view, View):
                view.prepare(lambda: map(self.to_rgb, images()))

    @torch.no_grad()
    def forward(
        self, images: Sequence[Tensor], detections: Sequence[Instances] = ()
    ) -> tuple[Sequence[Tensor], Tensor | None]:
        """The viewed images, and the window [B, 4] of its plain image that each shows."""
        if not self.steps:
            return images, None
        plain = [self.to_rgb(image) for image in images]
        viewed, windows = [], []
        with torch.autocast(images[0].device.type, enabled=False):
            for view in self.stateful:
                if isinstance(view, View):
                    view.observe(plain)
                    if detections:
                        view.aim(detections)
            for image in plain:
                window = torch.tensor([0.0, 0.0, image.shape[2], image.shape[1]])
                for step in self.steps.values():
                    pixel = (window[2:] - window[:2]) / torch.tensor(
                        [image.shape[2], image.shape[1]]
                    )
                    image = step(image)
                    if isinstance(image, tuple):
                        image, crop = image
                        window = window[:2].repeat(2) + torch.tensor(crop) * pixel.repeat(2)
                viewed.append(self.from_rgb(image))
                windows.append(window)
        return viewed, torch.stack(windows)
