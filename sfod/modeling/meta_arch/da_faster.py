"""DA-Faster (Chen et al., CVPR 2018): adversarial alignment of two domains' features.

    loss = detection losses on the source + image_alignment + instance_alignment
           + alignment_consistency

Discriminators learn to tell a reference domain (label 1) from the target (label 0), and the
detector learns to confuse them through gradient reversal. In DA-Faster the reference is the
labelled source. SOAP has no source, and uses the same losses with the teacher's unperturbed view
of the target as the reference.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn
from torchvision.ops import roi_align

from sfod.errors import SfodError
from sfod.losses import scale_gradient
from sfod.losses.needs import Need
from sfod.modeling.adapters.detector import BoxSites, DetectorPass
from sfod.modeling.boxes import apply_by_level
from sfod.modeling.fast.shared_pass import SharedPass
from sfod.modeling.meta_arch.learner import TARGET_ADVICE, Learner
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LOSSES


@META_ARCH_REGISTRY.register()
class DAFasterRCNN(Learner):
    """Inputs with `instances` are the source. The others are the target, and get no detection loss.

    Unless the config names a recipe or losses, its components are those of recipes/da_faster.yaml.
    """

    default_recipe = "da_faster"

    def check_batch(self, step: Step) -> None:
        if Need.REFERENCE in self.needs and not step.unlabeled:
            raise SfodError(f"DAFasterRCNN has no target to align the source with. {TARGET_ADVICE}")
        if Need.REFERENCE in self.needs and not step.labeled and self.teacher is None:
            raise SfodError(
                "DAFasterRCNN needs labelled source images. Name them in DATASETS.TRAIN."
            )


@dataclass
class Side:
    """One of the two domains of a step, as the discriminators see it."""

    step: Step
    label: float

    @property
    def _is_teacher(self) -> bool:
        return self.label == 1 and not self.step.labeled

    @property
    def run(self) -> DetectorPass:
        step = self.step
        run = step.student if self.label == 0 else step.source if step.labeled else step.teacher
        assert isinstance(run, DetectorPass)
        return run

    @property
    def sites(self) -> BoxSites:
        return self.step.source_sites if self.label == 1 and self.step.labeled else self.step.sites

    @cached_property
    def levels(self) -> Tensor:
        """[R], the index of the level that each RoI is pooled from."""
        return self.run.site_levels(self.sites)

    def _crops(self) -> Iterator[tuple[nn.Module, list[Tensor]]]:
        """For each level, its discriminator and the images' maps without padding.

        A GPU takes images of one size together, in fewer kernels. A CPU takes each by itself, which
        its cache holds better.
        """
        with torch.set_grad_enabled(not self._is_teacher):
            maps, sizes = self.run.maps, self.run.sizes
        for name, discriminator in self.step.learner.image_discriminators.items():
            stride = self.step.learner.strides[name]
            together = not maps[name].is_cpu and len(set(sizes)) == 1
            parts = [maps[name]] if together else maps[name].split(1)
            crops = [
                x[..., : -(-h // stride), : -(-w // stride)] for x, (h, w) in zip(parts, sizes)
            ]
            yield discriminator, crops

    @cached_property
    def _shared_passes(self) -> list[list[SharedPass]]:
        return [
            [SharedPass(discriminator, x) for x in crops] for discriminator, crops in self._crops()
        ]

    def image_logits(self, scale: float) -> list[list[Tensor]]:
        """For each level and image, [1, 1, h, w] without padding. `scale` scales the gradient."""
        learner = self.step.learner
        losses = learner.objective.losses.values()
        readers = sum(isinstance(loss, ImageAlignment | AlignmentConsistency) for loss in losses)
        if readers > 1 and learner.fast_kernels:
            levels = [[logits(scale) for logits in level] for level in self._shared_passes]
        else:
            levels = [
                [discriminator(scale_gradient(x, scale)) for x in crops]
                for discriminator, crops in self._crops()
            ]
        return [[image for x in level for image in x.float().split(1)] for level in levels]

    def instance_logits(self, scale: float) -> Tensor:
        """[R], each from the discriminator of the level that its RoI is pooled from."""
        sites, discriminators = self.sites, self.step.learner.instance_discriminators
        with torch.set_grad_enabled(not self._is_teacher):
            features = scale_gradient(self.run.outputs(sites).features, scale)
        if len(discriminators) == 1:
            return discriminators[0](features).float().flatten()
        return apply_by_level(list(discriminators), features, self.levels).float().flatten()


def _sides(step: Step) -> tuple[Side, Side]:
    """A step's reference and target. They hold it weakly, so that its maps are freed at once."""
    if "sides" not in step.shared:
        step.shared["sides"] = Side(weakref.proxy(step), 1), Side(weakref.proxy(step), 0)
    return step.shared["sides"]


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)


def _domain_loss(logits: Sequence[Tensor], label: float) -> Tensor:
    joined = torch.cat([x.flatten() for x in logits])
    return _mean(F.softplus(-joined if label else joined))


@LOSSES.register("image_alignment")
class ImageAlignment(Term):
    """Mean domain cross-entropy over positions, then levels, then the two domains.

    The discriminators descend it; the detector ascends it, `reversal` times as strongly.
    """

    needs = (Need.DETECTOR, Need.REFERENCE, Need.IMAGE_DISCRIMINATOR)

    def __init__(self, reversal: float = 0.1) -> None:
        super().__init__()
        self.reversal = reversal

    def forward(self, step: Step) -> Tensor:
        losses = [
            _domain_loss(level, side.label)
            for side in _sides(step)
            for level in side.image_logits(-self.reversal)
        ]
        return torch.stack(losses).mean()


@LOSSES.register("instance_alignment")
class InstanceAlignment(Term):
    """Mean domain cross-entropy over RoIs, then the two domains, reversed as for images."""

    needs = (Need.DETECTOR, Need.REFERENCE, Need.INSTANCE_DISCRIMINATOR)

    def __init__(self, reversal: float = 0.1) -> None:
        super().__init__()
        self.reversal = reversal

    def forward(self, step: Step) -> Tensor:
        losses = [_domain_loss([s.instance_logits(-self.reversal)], s.label) for s in _sides(step)]
        return torch.stack(losses).mean()


@LOSSES.register("alignment_consistency")
class AlignmentConsistency(Term):
    """Mean absolute difference between each RoI's domain probability and its image's.

    On a single map the image's is the spatial mean; on a pyramid, the mean inside the RoI on its
    own level. The detector descends this loss too: its gradient is scaled, never reversed.
    """

    needs = (Need.DETECTOR, Need.REFERENCE, Need.IMAGE_DISCRIMINATOR, Need.INSTANCE_DISCRIMINATOR)

    def __init__(self, image_scale: float = 0.1, instance_scale: float = 0.1) -> None:
        super().__init__()
        self.image_scale, self.instance_scale = image_scale, instance_scale

    def _image_probs(self, side: Side) -> Tensor:
        levels, strides = side.image_logits(self.image_scale), side.step.learner.strides.values()
        boxes = [found.tensor for found in side.run.view_boxes(side.sites)]
        if len(levels) == 1:
            return torch.cat([x.sigmoid().mean().expand(len(b)) for x, b in zip(levels[0], boxes)])
        inside = [
            torch.cat(
                [roi_align(x.sigmoid(), [b], 7, 1 / stride, 2, True) for x, b in zip(level, boxes)]
            )
            for level, stride in zip(levels, strides)
        ]
        probs = torch.cat(inside, dim=1).mean(dim=(2, 3))
        return probs.gather(1, side.levels[:, None])[:, 0]

    def forward(self, step: Step) -> Tensor:
        differences = [
            self._image_probs(side) - side.instance_logits(self.instance_scale).sigmoid()
            for side in _sides(step)
        ]
        return _mean(torch.cat(differences).abs())
