"""What `sfod.adapt` and `sfod.train` return."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sfod.checkpoint.weights import load_model, read_weights
from sfod.report.results import Results
from sfod.verdict import Verdict


class RunResult(dict[str, dict[str, Any]]):
    """The scores by data set, as in results.json, with the run's model and verdict.

    Attributes:
        weights: the file of the run's model.
        verdict: the content of verdict.json; None unless a trained detector was adapted.
    """

    def __init__(
        self, scores: Results, cfg: CfgNode, weights: Path, verdict: Verdict | None
    ) -> None:
        super().__init__(scores)
        self._cfg, self.weights, self.verdict = cfg, weights, verdict

    @cached_property
    def model(self) -> Any:
        """The plain model in evaluation mode, which takes and gives what detectron2's does."""
        weights = read_weights(str(self.weights))
        model = load_model(self._cfg, weights)
        model.sfod_weights = replace(weights, state=None)  # its classes and lineage
        return model
