"""A loss that keeps a backbone's activation statistics at the source's."""

import torch
from torch import Tensor, nn

from sfod.errors import SfodError
from sfod.losses import statistics_distance
from sfod.modeling.adapters.parts import backbone_of
from sfod.modeling.meta_arch.step import Step, Term
from sfod.modeling.norms.batch_norm import NO_STATISTICS, backbone_layers, observing
from sfod.registry import LOSSES


@LOSSES.register("norm_statistics")
class NormStatistics(Term):
    """Squared distance of each backbone norm layer's batch statistics from the source's.

    It is summed over layers. Use it with stored statistics, which then stay valid.
    """

    means: Tensor
    variances: Tensor

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        layers = backbone_layers(student)
        if not layers:
            raise SfodError(f"norm_statistics cannot work: {NO_STATISTICS}")
        for name, stored in (("means", "running_mean"), ("variances", "running_var")):
            self.register_buffer(name, torch.cat([getattr(layer, stored) for layer in layers]))

    def forward(self, step: Step) -> Tensor:
        student, distances = step.student, []
        layers = backbone_layers(student.model)
        widths = [len(layer.running_mean) for layer in layers]
        stored = dict(zip(layers, zip(self.means.split(widths), self.variances.split(widths))))

        def record(layer: nn.Module, features: Tensor) -> None:
            distances.append(statistics_distance(features, *stored[layer]))

        # A pass of its own: the one that other losses share may have run already, unobserved.
        with observing(layers, student.announce(), record):
            backbone_of(student.model)(student.padded.tensor)
        return torch.stack(distances).sum()
