"""OVANet's answer "unknown" (Saito and Saenko, ICCV 2021)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sfod.data.loader import Input
from sfod.losses import OpenSet
from sfod.losses.needs import Need
from sfod.modeling.layers import Layer, Outputs, Predict
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS


@LAYERS.register("open_head")
class OpenHead(Layer):
    """The one-vs-all head of the `open_set` loss, kept in the model.

    Each output gains `unknown`, which is true if that head gives the predicted class a probability
    under 0.5. Unlike in the authors' code, the head's weights are not renormalised.
    """

    tasks, needs = ("classification",), (Need.SOURCE,)

    def __init__(self, num_classes: int, feature_dim: int, entropy_weight: float = 0.1) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError("one class has no negative to learn from")
        self.open_set = OpenSet(num_classes, feature_dim, entropy_weight=entropy_weight)

    def forward(self, step: Step) -> dict[str, Tensor]:
        return self.open_set(step.rows)

    def predict(self, model: Any, predict: Predict, inputs: Sequence[Input]) -> Outputs:
        seen: list[Tensor] = []
        with model.head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            outputs = predict(inputs)
        return [
            output | {"unknown": bool(logits[output["logits"].argmax()] < 0)}
            for output, logits in zip(outputs, self.open_set.head(seen[-1]))
        ]
