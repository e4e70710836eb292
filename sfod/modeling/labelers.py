"""Pseudo-labellers: from a teacher's detections on one image to training targets.

A labeller returns `Instances` with `gt_boxes` and `gt_classes`. Class -1 marks a region that is
taught as neither object nor background.
"""

from detectron2.structures import Instances

from sfod.registry import LABELERS


@LABELERS.register()
def threshold(detections: Instances, score: float = 0.8, ignore_above: float = 1.0) -> Instances:
    """Detections from `score` up are objects; the rest from `ignore_above` up are ignored."""
    kept = detections[detections.scores >= min(score, ignore_above)]
    classes = kept.pred_classes.masked_fill(kept.scores < score, -1)
    return Instances(kept.image_size, gt_boxes=kept.pred_boxes, gt_classes=classes)
