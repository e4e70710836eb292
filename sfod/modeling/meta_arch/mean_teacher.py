"""The mean teacher (Tarvainen and Valpola, 2017) for detectors.

In each step:

1. The teacher detects objects in the unaugmented target images.
2. The pseudo-labeller, by default `threshold`, turns those detections into training targets.
3. The student takes the detector's own losses on them, `PseudoBoxes`, on strongly augmented views.
4. After the optimiser's step, teacher ← EMA · teacher + (1 - EMA) · student.

`Step` runs the two passes, and `Learner.after_step` does the averaging for every method.
"""

from collections.abc import Mapping
from typing import Any

from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import Tensor

from sfod.errors import SfodError
from sfod.losses.needs import Need
from sfod.modeling.adapters import DetectorPass
from sfod.modeling.meta_arch.learner import TARGET_ADVICE, Learner
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LABELERS, LOSSES


@META_ARCH_REGISTRY.register()
class MeanTeacherRCNN(Learner):
    """A student and its moving average. In evaluation mode it predicts with the average.

    Unless the config names a recipe or losses, its components are those of
    recipes/mean_teacher.yaml.
    """

    default_recipe = "mean_teacher"

    def check_batch(self, step: Step) -> None:
        if Need.TEACHER in self.needs and not step.unlabeled:
            raise SfodError(f"MeanTeacherRCNN has no target to pseudo-label. {TARGET_ADVICE}")


@LABELERS.register()
def threshold(detections: Instances, score: float = 0.8, ignore_above: float = 1.0) -> Instances:
    """Detections from `score` up are objects; the rest from `ignore_above` up are ignored.

    Like every pseudo-labeller, it returns `gt_boxes` and `gt_classes`. Class -1 marks a region that
    is taught as neither object nor background.
    """
    kept = detections[detections.scores >= min(score, ignore_above)]
    classes = kept.pred_classes.masked_fill(kept.scores < score, -1)
    return Instances(kept.image_size, gt_boxes=kept.pred_boxes, gt_classes=classes)


@LABELERS.register()
def calibrated(detections: Instances, background_weight: float = 1.0) -> Instances:
    """`threshold` at 0.4, or at 0.6 if the detector's loss gives the background a weight w < 1.

    Such a detector, as DETR with w = 0.1, overstates its scores: for an object of probability p,
    odds(score) = odds(p) / w.

    Args:
        background_weight: w, which the detector's adapter gives.
    """
    return threshold(detections, 0.6 if background_weight < 1 else 0.4)


@LOSSES.register("pseudo_boxes")
class PseudoBoxes(Term):
    """The detector's own losses on the labeller's boxes: hard pseudo-labels.

    Args:
        heads: false trains the proposal stage alone, and leaves the heads to soft labels.
    """

    needs = (Need.DETECTOR, Need.TEACHER, Need.LABELER)

    def __init__(self, heads: bool = True) -> None:
        super().__init__()
        self.heads = heads

    @staticmethod
    def reads_features(arguments: Mapping[str, Any]) -> bool:
        return not arguments.get("heads", True)

    def forward(self, step: Step) -> dict[str, Tensor]:
        assert isinstance(step.student, DetectorPass)
        losses = step.student.supervised(step.pseudo_labels, self.heads)
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}
