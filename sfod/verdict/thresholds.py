"""Score thresholds for the adapted detector, whose scores adaptation has moved."""

from collections.abc import Sequence

import numpy as np

from sfod.verdict.evidence import Evidence

THRESHOLDS = np.arange(5, 100) / 100
_MIN_DETECTIONS = 5


def _pooled(evidence: Evidence, label: int) -> Sequence[int]:
    """The classes whose boxes decide for `label`: all of them, if it has too few of its own."""
    return [label] if label in evidence.counted else range(len(evidence.boxes))


def matching_threshold(evidence: Evidence, label: int, old: float) -> float:
    """The threshold at which the adapted model has as many false positives as the source at `old`.

    Of those that come equally close without exceeding that number, it is the nearest to `old`. A
    source model that finds next to nothing has no operating point to match, and `old` stays.
    """
    labels = _pooled(evidence, label)
    (right,), (allowed,) = evidence.source.by_threshold(labels, evidence.weights, np.array([old]))
    if right + allowed < _MIN_DETECTIONS:
        return old
    _, false = evidence.adapted.by_threshold(labels, evidence.weights, THRESHOLDS)
    most = false[false <= allowed + 1e-6].max(initial=false[-1])
    return _nearest(THRESHOLDS[np.isclose(false, most)], old)


def best_f1_threshold(evidence: Evidence, label: int, old: float) -> float:
    """The threshold with the adapted model's best F1 = 2 · TP / (TP + FP + objects)."""
    labels = _pooled(evidence, label)
    true, false = evidence.adapted.by_threshold(labels, evidence.weights, THRESHOLDS)
    objects = evidence.adapted.objects(evidence.weights)[list(labels)].sum()
    f1 = 2 * true / (true + false + objects)
    return _nearest(THRESHOLDS[np.isclose(f1, f1.max())], old)


def _nearest(thresholds: np.ndarray, old: float) -> float:
    return float(thresholds[np.abs(thresholds - old).argmin()])
