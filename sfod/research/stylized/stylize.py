"""Stylised training images (Geirhos et al., ICLR 2019), by AdaIN (Huang and Belongie, 2017)."""

from collections.abc import Callable, Iterable
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.checkpoint.pretrained import fetch_weights
from sfod.data.catalog import target_files
from sfod.data.images import read_image, resize
from sfod.data.views import View, chance
from sfod.losses.distributed import all_cat
from sfod.progress import track
from sfod.registry import VIEWS

_SIDE = 64  # of the images that the decoder trains on, and that styles are read from
_STYLES = 64


def _style(maps: Tensor) -> Tensor:
    """[N, 2, C, 1, 1]: mean and standard deviation."""
    variance, mean = torch.var_mean(maps, dim=(2, 3), correction=0, keepdim=True)
    return torch.stack([mean, (variance + 1e-5).sqrt()], dim=1)


def adain(maps: Tensor, style: Tensor) -> Tensor:
    """`maps` [N, C, H, W] with the channel means and deviations of `style`."""
    own = _style(maps)
    return (maps - own[:, 0]) / own[:, 1] * style[:, 1] + style[:, 0]


@VIEWS.register("stylize")
class Stylize(View):
    """Gives an image the style of a random other one, with probability `p`.

    The published decoder fits only its own VGG, so a decoder is trained here before the run. To
    keep that short, the encoder is VGG-16 up to relu2_1, not VGG-19 up to relu4_1: it transfers
    colour and fine texture, not brush strokes.

    Args:
        styles: a folder of style images, such as paintings. By default, the training images.
        alpha: the weight of the new style.
        steps: how long the decoder trains.
        pretrained: whether the encoder has ImageNet weights, fetched through timm.
    """

    pool: Tensor

    def __init__(
        self,
        styles: str = "",
        p: float = 0.5,
        alpha: float = 1.0,
        steps: int = 300,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        self.files = target_files(styles) if styles else []
        self.p, self.alpha, self.steps, self.pretrained = p, alpha, steps, pretrained

        def conv(inputs: int, outputs: int) -> nn.Module:
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.encoder = nn.Sequential(
            conv(3, 64),
            nn.ReLU(),
            conv(64, 64),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            conv(64, 128),
            nn.ReLU(),
        )
        self.decoder = nn.Sequential(
            conv(128, 48),
            nn.ReLU(),
            nn.Upsample(scale_factor=2),
            conv(48, 24),
            nn.ReLU(),
            conv(24, 3),
        )
        self.requires_grad_(False)
        self.register_buffer("pool", torch.ones(_STYLES, 2, 128, 1, 1))

    def _encode(self, images: Tensor) -> Tensor:
        return self.encoder((images - 0.45) / 0.225)

    def _decode(self, maps: Tensor) -> Tensor:
        return self.decoder(maps / 4) + 0.45

    def prepare(self, sample: Callable[[], Iterable[Tensor]]) -> None:
        if self.pretrained:
            state = fetch_weights("vgg16.tv_in1k")
            self.encoder.load_state_dict(
                {k: state[f"features.{k}"] for k in self.encoder.state_dict()}
            )

        def small(images: Iterable[Tensor]) -> Tensor:
            return torch.stack([resize(x, (_SIDE, _SIDE)) for x in islice(images, _STYLES)])

        content = all_cat(small(sample()))  # every process trains the same decoder
        chosen = self.files[:: max(len(self.files) // _STYLES, 1)]
        styles = small(read_image(f) / 255 for f in chosen).to(content) if chosen else content
        self.pool.copy_(_style(self._encode(styles))[torch.arange(_STYLES) % len(styles)])
        maps = self._encode(content)
        optimizer = torch.optim.Adam(self.decoder.requires_grad_(True).parameters(), 2e-3)
        for _ in track(range(self.steps), "Style decoder"):
            style = self.pool[torch.randint(_STYLES, (4,))]
            wanted = adain(maps[torch.randint(len(maps), (4,))], style)
            got = self._encode(self._decode(wanted))
            optimizer.zero_grad()
            (F.mse_loss(got, wanted) + F.mse_loss(_style(got), style)).backward()
            optimizer.step()
        self.decoder.requires_grad_(False).zero_grad()

    def forward(self, image: Tensor) -> Tensor:
        if not chance(self.p):
            return image
        maps = self._encode(image[None])
        maps = maps.lerp(adain(maps, self.pool[torch.randint(_STYLES, (1,))]), self.alpha)
        return self._decode(maps)[0, :, : image.shape[1], : image.shape[2]].clamp(0, 1)
