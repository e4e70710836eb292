"""The verdict: matching, the interval, the decision and the thresholds."""

import numpy as np
import pytest
from support import detections

from sfod.evaluation import Detections
from sfod.evaluation.matching import Matches, Reference
from sfod.verdict import Evidence, decide
from sfod.verdict.evidence import estimated_reference

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]
CLASSES = ["car", "rider"]


def found(*rows):
    return Detections.of({"instances": detections(*rows)})


def truth(*rows):
    boxes, worths, classes = found(*rows)
    return Reference(boxes, classes, worths)


def evidence(*images, name="val", basis="labels"):
    """From each image's reference, and the source's and the adapted model's detections."""
    references, *models = zip(*images)
    source, adapted = (Matches.of(x, references, 2) for x in models)
    weights = np.ones(len(images))
    ap50 = np.stack([source.ap50(weights), adapted.ap50(weights)])
    return Evidence(basis, name, source, adapted, weights, ap50)


CAR, HIT, MISS = truth([*A, 1, 0]), found([*A, 0.9, 0]), found()
SAME, GAINED, LOST = (CAR, HIT, HIT), (CAR, MISS, HIT), (CAR, HIT, MISS)


def test_ap_counts_a_box_once_spares_regions_and_weighs_images():
    first = found([*A, 0.9, 0], [*A, 0.8, 0], [21, 1, 23, 3, 0.95, 0], [*C, 0.9, 1])
    references = [truth([*A, 1, 0], [*B, 0, -1], [*C, 1, 1]), truth([*A, 1, 0], [*B, 1, 0])]
    matched = Matches.of([first, found([*A, 0.7, 0])], references, 2)
    assert matched.ap50(np.ones(2)) == pytest.approx([100 * (1 + 2 / 3) / 3, 100])
    assert matched.ap50(np.array([0, 2])) == pytest.approx([50, 0])
    true, false = matched.by_threshold([0], np.ones(2), np.array([0.5, 0.75, 0.85]))
    assert (true.tolist(), false.tolist()) == ([2, 1, 1], [1, 1, 0])


def test_the_interval_is_paired():
    # The gain is the share of gained images, whose standard error is √(0.2 · 0.8 / 400) = 2%.
    verdict = decide(
        [evidence(*[GAINED] * 80, *[SAME] * 160, *[(CAR, MISS, MISS)] * 160)], CLASSES, 0.5
    )
    assert (verdict.decision, verdict.gain) == ("deploy", 20)
    assert verdict.interval == pytest.approx([20 - 1.645 * 2, 20 + 1.645 * 2], abs=0.5)


@pytest.mark.parametrize(
    "gained, lost, same, decision",
    [
        (0, 8, 42, "keep_source"),
        (0, 0, 50, "keep_source"),
        (5, 4, 41, "unsure"),
        (5, 0, 0, "unsure"),
    ],
)
def test_decisions(gained, lost, same, decision):
    verdict = decide([evidence(*[GAINED] * gained, *[LOST] * lost, *[SAME] * same)], CLASSES, 0.5)
    assert verdict.decision == decision
    assert ("sfod suggest --count" in verdict.reasons[-1]) == (decision == "unsure")


def test_one_rider_does_not_decide():
    rider = (truth([*B, 1, 1]), MISS, found([*B, 0.9, 1]))
    verdict = decide([evidence(rider, *[LOST] * 8, *[SAME] * 32)], CLASSES, 0.5)
    assert (verdict.decision, verdict.gain) == ("keep_source", -20)
    assert verdict.classes["rider"] == {"boxes": 1, "source": 0, "adapted": 100, "counts": False}


@pytest.mark.parametrize("basis, gain", [("labels", 50), ("estimate", 40)])
def test_an_estimate_weighs_classes_by_their_boxes(basis, gain):
    # 100 cars gain nothing and weigh 1/2. 50 riders gain 100 points and weigh 1/3.
    rider = (truth([*B, 1, 1]), MISS, found([*B, 0.9, 1]))
    assert evidence(*[SAME] * 100, *[rider] * 50, basis=basis).gain == pytest.approx(gain)


def test_an_old_domain_shows_forgetting_and_does_not_decide():
    old = evidence(*[LOST] * 10, *[SAME] * 30, name="day")
    verdict = decide([evidence(*[GAINED] * 40), old], CLASSES, 0.5)
    assert verdict.decision == "deploy" and verdict.old_domains["day"]["gain"] == -25
    assert "On day" in verdict.reasons[-1] and "forgotten" in verdict.reasons[-1]


def test_thresholds_keep_the_false_positives_or_give_the_best_f1():
    source = found([*A, 0.9, 0], [*B, 0.555, 0], [*C, 0.3, 0])
    adapted = found([*A, 0.95, 0], [*B, 0.805, 0], [*C, 0.605, 0])
    verdict = decide([evidence(*[(CAR, source, adapted)] * 40)], CLASSES, 0.5)
    assert verdict.thresholds == {"car": 0.61, "rider": 0.61}
    assert verdict.best_f1_thresholds["car"] == 0.81


def test_a_blind_source_model_leaves_the_threshold():
    adapted = found([*A, 0.95, 0], [*B, 0.9, 0])
    assert decide([evidence(*[(CAR, MISS, adapted)] * 40)], CLASSES, 0.4).thresholds["car"] == 0.4


def test_the_adapted_model_has_a_minority_vote_in_the_estimate():
    reference = estimated_reference(detections([*A, 0.75, 0]), found([*A, 1, 0], [*B, 1, 0]))
    assert reference.worths == pytest.approx([0.64 / 0.68, 0.04 / 0.68])


def test_without_evidence_it_is_unsure():
    verdict = decide([], CLASSES, 0.7)
    assert (verdict.decision, verdict.gain, verdict.thresholds["car"]) == ("unsure", None, 0.7)
