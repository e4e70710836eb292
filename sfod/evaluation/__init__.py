"""Scores: AP for detection, accuracy for classification, mIoU for segmentation."""

from sfod.evaluation.detection import Detections, DetectionScorer
from sfod.evaluation.scorer import ClassificationScorer, Scorer, SegmentationScorer

SCORERS: dict[str, type[Scorer]] = {
    "detection": DetectionScorer,
    "classification": ClassificationScorer,
    "segmentation": SegmentationScorer,
}

__all__ = ["SCORERS", "DetectionScorer", "Detections", "Scorer"]
