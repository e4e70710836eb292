"""Super-target perturbation from SOAP (Xiong et al., 2021)."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from sfod.data.images import resize
from sfod.data.views import View, uniform
from sfod.losses.distributed import all_sum
from sfod.registry import VIEWS


@VIEWS.register("super_target")
class SuperTarget(View):
    """beta · image + (1 - beta) · N, where N is a mean of target images.

    Averaging cancels the content and leaves what the domain adds, so more of N makes an image
    more target than the target. N is kept at one `size` and stretched over each image.

    Args:
        beta: the image's share, or a range to draw it from for each image. Above 1, N is taken
            away instead.
        estimator: N is the mean of a sample of the "dataset", of the "batch", or a "running"
            mean of batch means with this `momentum`.
    """

    perturbation: Tensor
    started: Tensor

    def __init__(
        self,
        beta: float | Sequence[float] = 0.8,
        estimator: str = "dataset",
        momentum: float = 0.5,
        size: Sequence[int] = (360, 640),
        batch_size: int = 2,
    ) -> None:
        super().__init__()
        self.low, self.high = beta if isinstance(beta, Sequence) else (beta, beta)
        if not 0 <= self.low <= self.high <= 2:
            raise ValueError("beta must lie between 0 and 2")
        if estimator not in ("dataset", "batch", "running"):
            raise ValueError("estimator must be dataset, batch or running")
        if estimator == "batch" and batch_size < 2:
            raise ValueError("the mean of one image perturbs nothing: raise SOLVER.IMS_PER_BATCH")
        self.estimator = estimator
        self.momentum = momentum if estimator == "running" else 0.0
        self.register_buffer("perturbation", torch.zeros(3, *size))
        self.register_buffer("started", torch.tensor(False))

    def _absorb(self, images: Iterable[Tensor]) -> None:
        total, count = torch.zeros_like(self.perturbation), self.perturbation.new_zeros(())
        for image in images:
            total += resize(image, (total.shape[1], total.shape[2]))
            count += 1
        self.perturbation.lerp_(all_sum(total) / all_sum(count), 1 - self.momentum * self.started)
        self.started.fill_(True)

    def prepare(self, images: Callable[[], Iterable[Tensor]]) -> None:
        if self.estimator == "dataset":
            self._absorb(images())

    def observe(self, images: Sequence[Tensor]) -> None:
        # Outside sfod's trainer nobody calls `prepare`, and the first batch stands in.
        if self.estimator != "dataset" or not self.started:
            self._absorb(images)

    def forward(self, image: Tensor) -> Tensor:
        perturbation = resize(self.perturbation, (image.shape[1], image.shape[2]))
        return torch.lerp(perturbation, image, uniform(self.low, self.high)).clamp(0, 1)
