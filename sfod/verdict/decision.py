"""Deploy, keep the source, or unsure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sfod.errors import some
from sfod.verdict.evidence import CONFIDENCE, Evidence
from sfod.verdict.thresholds import best_f1_threshold, matching_threshold

VERDICT_FILE = "verdict.json"
HEADLINES = {
    "deploy": "Deploy the adapted model",
    "keep_source": "Keep the source model",
    "unsure": "Unsure",
}

_NEGLIGIBLE = 0.5  # AP50 points
_MIN_BOXES, _MIN_IMAGES = 20, 6  # under which the bootstrap itself cannot be trusted
_USUAL_FRAMES = 200  # to label, where nothing tells how many are needed


@dataclass
class Verdict:
    """The content of verdict.json. Gains are in AP50 points, and None if nothing was measured.

    Attributes:
        decision: "deploy", "keep_source" or "unsure".
        basis: "labels" or "estimate".
        thresholds: by class, the adapted model's equivalent of `SFOD.OPERATING_THRESHOLD`.
        classes: by class, its `boxes`, the `source` and `adapted` AP50, and whether it `counts`.
        old_domains: the `gain` and `interval` on each further labelled data set.
        frames_to_label: how many would settle an "unsure".
    """

    decision: str
    basis: str
    gain: float | None
    interval: list[float] | None
    thresholds: dict[str, float]
    reasons: list[str]
    best_f1_thresholds: dict[str, float] = field(default_factory=dict)
    classes: dict[str, dict[str, float]] = field(default_factory=dict)
    old_domains: dict[str, dict[str, float | list[float]]] = field(default_factory=dict)
    frames_to_label: int | None = None
    format_version: int = 1

    @property
    def headline(self) -> str:
        """The decision in words."""
        return HEADLINES[self.decision]


def decide(
    evidence: Sequence[Evidence], classes: Sequence[str], old_threshold: float, kept: str = ""
) -> Verdict:
    """The verdict on an adapted detector.

    Args:
        evidence: on the target, and then on any old domains. There may be none.
        kept: why the run's result is the source model, if it is.
    """
    verdict = Verdict("unsure", "estimate", None, None, dict.fromkeys(classes, old_threshold), [])
    if evidence:
        _fill_in(verdict, evidence[0], classes, old_threshold)
    if kept:
        verdict.decision, verdict.gain, verdict.interval = "keep_source", 0.0, [0.0, 0.0]
        verdict.thresholds = dict.fromkeys(classes, old_threshold)
        verdict.reasons = [f"The result is {kept}."]
        return verdict
    if evidence:
        _judge(verdict, evidence[0], classes)
    else:
        verdict.reasons.append("No image was labelled or held out, so the gain is unknown.")
    if verdict.decision == "unsure":
        count = verdict.frames_to_label = _frames_to_label(evidence[0] if evidence else None)
        verdict.reasons.append(
            f"About {count} labelled frames, given as --dataset, should settle it. "
            f"`sfod suggest --count {count}` picks frames and pre-fills their boxes."
        )
    for old in evidence[1:]:
        verdict.old_domains[old.name] = {"gain": round(old.gain, 2), "interval": _rounded(old)}
        finding = "it has forgotten some" if old.interval[1] < 0 else "no forgetting is shown"
        verdict.reasons.append(f"On {old.name}, AP50 changes by {_change(old)}: {finding}.")
    return verdict


def _rounded(evidence: Evidence) -> list[float]:
    return [round(end, 2) for end in evidence.interval]


def _change(evidence: Evidence) -> str:
    low, high = evidence.interval
    return f"{evidence.gain:+.1f} ({CONFIDENCE:.0%} interval {low:+.1f} to {high:+.1f})"


def _fill_in(verdict: Verdict, evidence: Evidence, classes: Sequence[str], old: float) -> None:
    verdict.basis = evidence.basis
    verdict.gain, verdict.interval = round(evidence.gain, 2), _rounded(evidence)
    for label, name in enumerate(classes):
        verdict.thresholds[name] = matching_threshold(evidence, label, old)
        if evidence.basis == "labels":
            verdict.best_f1_thresholds[name] = best_f1_threshold(evidence, label, old)
        if boxes := round(evidence.boxes[label]):
            source, adapted = evidence.ap50[:, label].round(2).tolist()
            figures = {"boxes": boxes, "source": source, "adapted": adapted}
            verdict.classes[name] = figures | {"counts": bool(label in evidence.counted)}


def _judge(verdict: Verdict, evidence: Evidence, classes: Sequence[str]) -> None:
    counted, images = some(classes[x] for x in evidence.counted), len(evidence.weights)
    if evidence.basis == "labels":
        verdict.reasons.append(
            f"On the {images} labelled images of {evidence.name}, AP50 changes by "
            f"{_change(evidence)}, over {counted}."
        )
    else:
        verdict.reasons.append(
            f"AP50 changes by {_change(evidence)}, over {counted}. This is an estimate without "
            f"labels, against the teachers' boxes on {images} images that did not train."
        )
    if rare := [name for name, figures in verdict.classes.items() if not figures["counts"]]:
        verdict.reasons.append(f"These classes have too few boxes to count: {some(rare)}.")

    low, high = evidence.interval
    occupied = len(np.unique(evidence.source.references[:, 0]))
    if evidence.boxes.sum() < _MIN_BOXES or occupied < _MIN_IMAGES:
        verdict.reasons.append("The images hold too few objects to tell.")
    elif high < _NEGLIGIBLE:
        verdict.decision = "keep_source"
    elif low > 0:
        verdict.decision = "deploy"
    else:
        verdict.reasons.append("The interval allows both a gain and a loss.")


def _frames_to_label(evidence: Evidence | None) -> int:
    """Enough to narrow the interval's half-width h to the gain g, or to 1 point if that is more:
    frames = images · (h / max(|g|, 1))², and at least twice as many as there are, in fifties."""
    if evidence is None:
        return _USUAL_FRAMES
    low, high = evidence.interval
    factor = ((high - low) / 2 / max(abs(evidence.gain), 1)) ** 2
    return 50 * math.ceil(min(len(evidence.weights) * max(factor, 2), 5000) / 50)
