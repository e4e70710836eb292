"""Ranking finished models on unlabelled images."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances

from sfod.engine.weights import load_model, read_weights
from sfod.losses import Rows, information_maximization
from sfod.losses.distributed import all_cat
from sfod.methods.agreement import choose_scale, consensus_ap
from sfod.methods.domains import open_target
from sfod.modeling.consensus import Sample, fuse
from sfod.modeling.plain import adapter_for

_PIXELS = 256  # of a segmenter's output that stand for an image


@torch.no_grad()
def label_free_scores(cfg: CfgNode, models: Sequence[str]) -> list[float]:
    """A figure for each model file on a sample of `SFOD.TARGET`; higher is better.

    Detectors are scored against the consensus of the first, the least trained, as in the default
    recipe. Other models are scored by the information that their predictions carry.
    """

    adapter, scores = adapter_for(cfg), []
    detection = adapter.task == "detection"
    batches = list(open_target(cfg).survey(cfg.SFOD.SURVEY_IMAGES, 2 if detection else 16))
    reference: list[Instances] = []
    for path in models:
        model = load_model(cfg, read_weights(path))
        if detection:
            sample = Sample(
                adapter(model, [x["image"].to(model.device) for x in batch]) for batch in batches
            )
            if not reference:
                views = sample.detect(mirror=True), sample.detect(choose_scale(sample))
                reference = [fuse(pair) for pair in zip(*views)]
            scores.append(consensus_ap(sample.detect(), reference))
        else:
            logits = torch.cat([_logits(output) for batch in batches for output in model(batch)])
            scores.append(-float(information_maximization(Rows(all_cat(logits)))))
    return scores


def _logits(output: dict[str, Any]) -> torch.Tensor:
    if "logits" in output:
        return output["logits"][None]
    return Rows(output["sem_seg"].flatten(1).T).thinned(_PIXELS).logits
