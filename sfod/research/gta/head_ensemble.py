"""The source-time part of Generalize-then-Adapt (Kundu et al., ICCV 2021)."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfod.data import views
from sfod.losses import Rows, entropy
from sfod.losses.distributed import all_sum
from sfod.losses.needs import Need
from sfod.modeling.adapters import Passes, SegmenterPass
from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS
from sfod.research.gta.fourier import swap_amplitudes

# Pseudo-domains, each from an image and another of its batch, both RGB in 0 to 1.
_GROUPS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    swap_amplitudes,
    lambda image, _: views.color_jitter(image, 1.0, hue=0.1),
    lambda image, _: views.noise(views.blur(image, 1.0) * 0.6 + 0.3, 0.05),  # weather
    lambda image, _: (image * 5).round() / 5,  # cartoon
)


@LAYERS.register("head_ensemble")
class HeadEnsemble(Layer):
    """Leave-one-out segmentation heads, and a conditional auto-encoder that refines predictions.

    The model's own head trains on every augmentation group, and head i on all but group i. The
    auto-encoder learns to correct head i's predictions on group i, and so learns a prior on the
    layout of scenes.

    There are four cheap groups in place of the paper's five, and the auto-encoder trains along with
    the heads, not after them.

    Attributes:
        refining: whether the model's own predictions go through the auto-encoder.
    """

    tasks, needs = ("segmentation",), (Need.LABELS, Need.OWN_SUPERVISION)

    def __init__(self, model: Any, num_classes: int, feature_dim: int, hidden: int = 32) -> None:
        super().__init__()
        self.heads = nn.ModuleList(copy.deepcopy(model.sem_seg_head) for _ in _GROUPS)
        self.encoder = nn.Sequential()
        for inputs, dilation in ((num_classes + feature_dim, 1), (hidden, 2), (hidden, 4)):
            stride = 2 if dilation == 1 else 1
            self.encoder.extend(
                [nn.Conv2d(inputs, hidden, 3, stride, dilation, dilation), nn.ReLU()]
            )
        self.decoder = nn.Conv2d(hidden, num_classes, 1, bias=False)
        nn.init.zeros_(self.decoder.weight)
        self.refining = False
        model.sem_seg_head.predictor.register_forward_hook(self._hook)

    def refine(self, logits: Tensor, features: Tensor) -> Tensor:
        """Better logits [B, K, h, w], given the features [B, D, h, w] that they came from."""
        change = self.decoder(self.encoder(torch.cat([logits.softmax(dim=1), features], dim=1)))
        return logits + F.interpolate(change, logits.shape[2:], mode="bilinear")

    def _hook(self, module: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        return self.refine(logits, inputs[0]) if self.refining else logits

    def forward(self, step: Step) -> dict[str, Tensor]:
        plain, groups = step.source, torch.randint(len(_GROUPS) + 1, (len(step.labeled),))
        rgb, images = [step.learner.views.to_rgb(image) for image in plain.images], []
        for image, other, group in zip(rgb, rgb[1:] + rgb[:1], groups.tolist()):
            image = _GROUPS[group](image, other) if group < len(_GROUPS) else image
            images.append(step.learner.views.from_rgb(image))
        run = SegmenterPass(plain.model, images, plain.windows, plain.domains)
        truth = run.padded_labels([record["sem_seg"] for record in step.labeled])

        def loss(logits: Tensor, shown: Tensor) -> Tensor:
            return run.cross_entropy(logits[shown], truth[shown])

        heads, refined = [], []
        for index, head in enumerate(self.heads):
            (logits, features), unseen = run.through(head), groups == index
            heads.append(loss(logits, ~unseen))
            refined.append(loss(self.refine(logits.detach(), features.detach()), unseen))
        return {
            "global": loss(run.through(plain.model.sem_seg_head)[0], groups >= 0),
            "heads": torch.stack(heads).mean(),
            "refining": torch.stack(refined).mean(),
        }

    def choose(self, model: Any, passes: Passes) -> None:
        """Make the head with the lowest entropy on `passes` the model's own."""
        heads, totals = [model.sem_seg_head, *self.heads], []
        for run in passes():
            assert isinstance(run, SegmenterPass)
            pixels = (run.through(head)[0].movedim(1, -1).flatten(0, 2) for head in heads)
            totals.append(torch.stack([entropy(Rows(logits)) for logits in pixels]))
        best = heads[int(all_sum(torch.stack(totals).sum(dim=0)).argmin())]
        model.sem_seg_head.load_state_dict(best.state_dict())
