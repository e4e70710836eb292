"""Deep domain-adversarial image generation (Zhou et al., AAAI 2020)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.data.images import resize
from sfod.losses.needs import Need
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LOSSES
from sfod.research.shared.model_parts import restrict_gradient, small_encoder, task_loss


class _Generator(nn.Module):
    """DDAIG's generator: [N, 3, H, W] -> the same, within ±1."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def unit(inputs: int, size: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, width, size, padding=size // 2), nn.GroupNorm(width, width)]

        self.first = nn.Sequential(*unit(3, 3), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(*unit(width, 3), nn.ReLU(), *unit(width, 3)) for _ in range(3)
        )
        self.last = nn.Sequential(*unit(2 * width, 1), nn.ReLU(), nn.Conv2d(width, 3, 1), nn.Tanh())

    def forward(self, images: Tensor) -> Tensor:
        x = self.first(images)
        for block in self.blocks:
            x = x + block(x)
        return self.last(torch.cat([x, x.mean(dim=(2, 3), keepdim=True).expand_as(x)], dim=1))


@LOSSES.register("adversarial_images")
class AdversarialImages(Term):
    """DDAIG (Zhou et al., AAAI 2020).

    A generator perturbs each image so that a domain classifier fails on it while the task model
    does not. After the fraction `warm_up` of the run, the task model trains on those images too.

    Unlike in the paper, the three networks are updated in one step, the generator is narrower and
    works at `size` pixels, and the domain classifier is small.
    """

    needs = (Need.DOMAINS, Need.COLOR)

    def __init__(
        self,
        domains: int,
        strength: float = 0.3,
        warm_up: float = 0.12,
        size: int = 56,
        width: int = 16,
    ) -> None:
        super().__init__()
        self.strength, self.warm_up, self.size = strength, warm_up, (size, size)
        self.generator, self.discriminator = _Generator(width), small_encoder(domains)

    def forward(self, step: Step) -> dict[str, Tensor]:
        run: Any = step.source
        small = torch.stack([resize(image / 255, self.size) for image in run.images])
        change = self.strength * self.generator(small).float()
        images = [
            x + 255 * resize(more, size) for x, more, size in zip(run.images, change, run.sizes)
        ]
        task = task_loss(type(run)(run.model, images, run.windows, run.domains), step.labeled)
        domains, own = torch.tensor(run.domains, device=small.device), self.generator.parameters
        return {
            "task": restrict_gradient(task, own()) if step.progress < self.warm_up else task,
            "fooling": restrict_gradient(
                -F.cross_entropy(self.discriminator(small + change), domains), own()
            ),
            "discriminator": F.cross_entropy(self.discriminator(small), domains),
        }
