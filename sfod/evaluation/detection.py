"""Average precision, by COCO's matching."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from sfod.data.dataset import CROWD, DIFFICULT, Frame
from sfod.evaluation.scorer import Scorer

MAX_DETECTIONS = 100  # that count, in each image and class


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
        labelled = [self.labels.boxes(frame) for frame in self.labels.frames]
        truth = _by_class([(classes, boxes, kinds) for boxes, classes, kinds in labelled])
        found = _by_class([(x.classes, x.boxes, x.scores) for x in digests])
        nothing = np.zeros((0, 6))
        # One class at a time, so that memory does not grow with images × classes.
        precision = np.full((10, 101, len(self.labels.classes)), -1.0)  # IoUs, recalls, classes
        for label in set(self.labels.scored) & set(truth):
            with_regions = np.concatenate([truth[label], truth.get(-1, nothing)])
            precision[..., label] = _precision(with_regions, found.get(label, nothing))
        present = precision[0, 0] >= 0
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


def _by_class(images: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> dict[int, np.ndarray]:
    """From each image's classes [n], corners [n, 4] and one more value [n], to a table for each
    class, whose rows are: the image's index, x1, y1, x2, y2, that value."""
    classes, boxes, values = (np.concatenate(part) for part in zip(*images))
    indices = np.repeat(np.arange(len(images)), [len(image[0]) for image in images])
    order = classes.argsort(kind="stable")
    labels, starts = np.unique(classes[order], return_index=True)
    table = np.column_stack([indices, boxes, values])[order]
    return dict(zip(labels.tolist(), np.split(table, starts[1:])))


def _precision(truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """One class's precision [10 IoUs, 101 recalls]; -1 if it has no object. The tables come from
    `_by_class`, with the kind as the last value of `truth`, and the score as that of `found`."""
    images = [{"id": index} for index in np.union1d(truth[:, 0], found[:, 0]).astype(int).tolist()]

    def as_coco(table: np.ndarray, fields: Callable[[float], dict[str, float]]) -> COCO:
        rows = zip(table[:, 0].astype(int).tolist(), to_xywh(table[:, 1:5]), table[:, 5].tolist())
        annotations = [
            {"id": number, "image_id": image, "category_id": 0, "bbox": box, **fields(value)}
            for number, (image, box, value) in enumerate(rows, 1)
        ]
        coco = COCO()
        coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
        coco.createIndex()
        return coco

    # A negative area falls outside the range below, so that the box is ignored.
    evaluation = COCOeval_faster(
        as_coco(truth, lambda k: {"iscrowd": int(k == CROWD), "area": -1 if k == DIFFICULT else 1}),
        as_coco(found, lambda score: {"iscrowd": 0, "area": 1, "score": score}),
        "bbox",
    )
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 2]], ["all"]
    evaluation.params.maxDets = [MAX_DETECTIONS]
    evaluation.evaluate()
    evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., 0, 0, 0]
