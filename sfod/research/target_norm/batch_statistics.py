"""Target-specific normalisation (Zhang et al., 2020)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.layers import Layer, Outputs, Predict
from sfod.modeling.norms.batch_norm import NO_STATISTICS, backbone_layers, observing
from sfod.registry import LAYERS


@LAYERS.register("test_statistics")
class TestStatistics(Layer):
    """Normalises each test batch by its own statistics, and keeps no state.

    A prediction therefore depends on the other images of its batch, which sfod samples with a fixed
    seed. As in the authors' code, the journal version's bank of earlier images is left out.

    Args:
        share: the weight of the batch's statistics, against the stored ones.
        companions: the size of a test batch.
    """

    def __init__(
        self, model: Any, batch: Batch, fresh: bool, share: float = 1.0, companions: int = 16
    ) -> None:
        super().__init__()
        if fresh and not backbone_layers(model):
            raise SfodError(f"test_statistics cannot work: {NO_STATISTICS}")
        self.batch, self.share, model.companions = batch, share, companions

    @torch.no_grad()
    def predict(self, model: Any, predict: Predict, inputs: Sequence[Input]) -> Outputs:
        stored = {m: (m.running_mean, m.running_var) for m in backbone_layers(model)}

        def use(layer: Any, features: Tensor) -> None:
            variance, mean = torch.var_mean(features.float(), dim=0, correction=0)
            layer.running_mean = stored[layer][0].lerp(mean, self.share)
            layer.running_var = stored[layer][1].lerp(variance, self.share)

        try:
            with observing(stored, self.batch, use):
                return predict(inputs)
        finally:
            for layer, statistics in stored.items():
                layer.running_mean, layer.running_var = statistics
