"""Losses on boxes and on norm statistics."""

from typing import Any

import torch
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.losses import statistics_distance
from sfod.modeling.adapters import DetectorPass
from sfod.modeling.norms import NO_STATISTICS, observing, statistics_layers
from sfod.modeling.step import Step, Term
from sfod.registry import LOSSES


@LOSSES.register("pseudo_boxes")
class PseudoBoxes(Term):
    """The detector's own losses on the labeller's boxes: hard pseudo-labels.

    Args:
        heads: false trains the proposal stage alone, and leaves the heads to soft labels.
    """

    needs = ("detector", "teacher", "labeler")

    def __init__(self, heads: bool = True) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, step: Step) -> dict[str, Tensor]:
        assert isinstance(step.student, DetectorPass)
        losses = step.student.supervised(step.pseudo_labels, self.heads)
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}


@LOSSES.register("soft_boxes")
class SoftBoxes(Term):
    """L1 distance to the teacher's box deltas, each class's weighted by its probability."""

    needs = ("detector", "teacher")

    def forward(self, step: Step) -> Tensor:
        assert isinstance(step.student, DetectorPass) and isinstance(step.teacher, DetectorPass)
        rows = step.teacher_rows
        difference = (
            step.student.outputs(step.sites).deltas - step.teacher.outputs(step.sites).deltas
        )
        return rows.mean((difference.abs().sum(dim=2) * rows.probs[:, :-1]).sum(dim=1))


@LOSSES.register("norm_statistics")
class NormStatistics(Term):
    """Squared distance of each backbone norm layer's batch statistics from the source's.

    It is summed over layers. Use it with stored statistics, which then stay valid.
    """

    means: Tensor
    variances: Tensor

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        layers = _backbone_layers(student)
        if not layers:
            raise SfodError(f"norm_statistics cannot work: {NO_STATISTICS}")
        for name, stored in (("means", "running_mean"), ("variances", "running_var")):
            self.register_buffer(name, torch.cat([getattr(layer, stored) for layer in layers]))

    def forward(self, step: Step) -> Tensor:
        student, distances = step.student, []
        layers = _backbone_layers(student.model)
        widths = [len(layer.running_mean) for layer in layers]
        stored = dict(zip(layers, zip(self.means.split(widths), self.variances.split(widths))))

        def record(layer: nn.Module, features: Tensor) -> None:
            distances.append(statistics_distance(features, *stored[layer]))

        # A pass of its own: the one that other losses share may have run already, unobserved.
        with observing(layers, student.padded, record):
            student.model.backbone(student.padded.tensor)
        return torch.stack(distances).sum()


def _backbone_layers(model: nn.Module) -> list[Any]:
    return [m for name, m in statistics_layers(model).items() if name.startswith("backbone.")]
