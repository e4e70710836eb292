"""Average precision, by COCO's matching."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from sfod.data.dataset import CROWD, DIFFICULT, Frame
from sfod.evaluation.scorer import Scorer


class Detections(NamedTuple):
    """One image's corners [n, 4], scores [n] and classes [n]."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(cls, output: Mapping[str, Any]) -> "Detections":
        """From a detector's output for one image."""
        found = output["instances"]
        parts = (found.pred_boxes.tensor, found.scores, found.pred_classes)
        return cls(*(part.cpu().numpy() for part in parts))


def to_xywh(boxes: np.ndarray) -> list[list[float]]:
    """Corners [n, 4] as COCO's boxes."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()


class DetectionScorer(Scorer):
    """COCO's 101-point AP, and VOC07's 11-point AP50 over the same matches."""

    metrics = ("AP50", "AP", "AP75", "AP50_voc07")
    per_class = "per_class_AP50"

    def digest(self, frame: Frame, output: Mapping[str, Any]) -> Detections:
        return Detections.of(output)

    def score(self, digests: Sequence[Detections]) -> dict[str, Any]:
        scored = self.labels.scored
        truth, found = [], []
        for image, (frame, detections) in enumerate(zip(self.labels.frames, digests, strict=True)):
            boxes, classes, kinds = self.labels.boxes(frame)
            # A negative area falls outside the range below, so that the box is ignored.
            truth += [
                {
                    "image_id": image,
                    "category_id": category,
                    "bbox": box,
                    "iscrowd": int(kind == CROWD),
                    "area": -1 if kind == DIFFICULT else 1,
                }
                for box, label, kind in zip(to_xywh(boxes), classes.tolist(), kinds.tolist())
                for category in (scored if label < 0 else [label])
            ]
            found += [
                {
                    "image_id": image,
                    "category_id": label,
                    "bbox": box,
                    "score": score,
                    "area": 1,
                    "iscrowd": 0,
                }
                for box, score, label in zip(
                    to_xywh(detections.boxes),
                    detections.scores.tolist(),
                    detections.classes.tolist(),
                )
            ]
        precision = self._precision(truth, found, len(digests))  # [10 IoUs, 101 recalls, K]
        present = (precision[0, 0] >= 0) & np.isin(np.arange(precision.shape[2]), scored)
        by_class = self._by_name(precision[0].mean(axis=0), present)
        precision = 100 * precision[..., present]
        return {
            "AP": float(precision.mean()),
            "AP50": float(precision[0].mean()),
            "AP75": float(precision[5].mean()),
            "AP50_voc07": float(precision[0, ::10].mean()),
            self.per_class: by_class,
            "precision_at_recall": dict(zip(by_class, precision[0, ::5].T.round(1).tolist())),
        }

    def _precision(self, truth: list[dict], found: list[dict], images: int) -> np.ndarray:
        def index(annotations: list[dict]) -> COCO:
            for number, annotation in enumerate(annotations, 1):
                annotation["id"] = number
            coco = COCO()
            coco.dataset = {
                "images": [{"id": i} for i in range(images)],
                "categories": [{"id": i} for i in range(len(self.labels.classes))],
                "annotations": annotations,
            }
            coco.createIndex()
            return coco

        evaluation = COCOeval_faster(index(truth), index(found), "bbox")
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 2]], ["all"]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
        return np.asarray(evaluation.eval["precision"])[..., 0, 0]
