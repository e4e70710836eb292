"""Losses over whole labelled source domains, for a model that must work on unseen ones."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.data.images import resize
from sfod.data.loader import Input
from sfod.modeling.adapters import Pass
from sfod.modeling.places import only_for, small_encoder
from sfod.modeling.step import Step, Term
from sfod.registry import LOSSES


def _task_loss(run: Pass, records: Sequence[Input]) -> Tensor:
    losses = run.supervised([record[run.label_key] for record in records])
    return torch.stack(list(losses.values())).sum()


@LOSSES.register("meta_learning")
class MetaLearning(Term):
    """MLDG (Li et al., AAAI 2018), to first order: the loss on some domains, plus `beta` times
    that on the others after a step of `inner_rate` on the first."""

    needs = ("domains", "own supervision")

    def __init__(self, inner_rate: float = 0.001, beta: float = 1.0) -> None:
        super().__init__()
        self.inner_rate, self.beta = inner_rate, beta

    def forward(self, step: Step) -> dict[str, Tensor]:
        learner = step.learner
        domains = torch.tensor([record["domain"] for record in step.labeled]).unique()
        first = domains[torch.randperm(len(domains))][: int(torch.randint(1, len(domains), ()))]
        parameters = [p for p in learner.student.parameters() if p.requires_grad]

        def loss(inner: bool) -> Tensor:
            records = [record for record in step.labeled if (record["domain"] in first) == inner]
            run = learner.run(learner.student, records, learner.views)
            return only_for(_task_loss(run, records), parameters)

        train, before = loss(True), [parameter.data for parameter in parameters]
        gradients = torch.autograd.grad(
            train, parameters, retain_graph=True, materialize_grads=True
        )
        for parameter, gradient in zip(parameters, gradients):
            parameter.data = parameter.data - self.inner_rate * gradient
        test = loss(False)
        for parameter, value in zip(parameters, before):
            parameter.data = value
        return {"train": train, "test": self.beta * test}


class _Perturber(nn.Module):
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
    """DDAIG (Zhou et al., AAAI 2020): a generator changes images so that a domain classifier
    fails on them and the model does not. The model learns from them too, after `warm_up`.

    The three networks step at once. The generator is narrower than the paper's and works at
    `size` pixels, and the domain classifier is small.
    """

    needs = ("domains", "colour")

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
        self.generator, self.judge = _Perturber(width), small_encoder(domains)

    def forward(self, step: Step) -> dict[str, Tensor]:
        run: Any = step.source
        small = torch.stack([resize(image / 255, self.size) for image in run.images])
        change = self.strength * self.generator(small).float()
        images = [
            x + 255 * resize(more, size) for x, more, size in zip(run.images, change, run.sizes)
        ]
        task = _task_loss(type(run)(run.model, images, run.windows, run.domains), step.labeled)
        domains, own = torch.tensor(run.domains, device=small.device), self.generator.parameters
        return {
            "task": only_for(task, own()) if step.progress < self.warm_up else task,
            "fooling": only_for(-F.cross_entropy(self.judge(small + change), domains), own()),
            "judge": F.cross_entropy(self.judge(small), domains),
        }
