"""Meta-architectures, and the adapters through which they reach a user's model."""

from sfod.modeling import adapters, detection_losses, discriminators
from sfod.modeling.adapters.timm_classifier import TimmClassifier
from sfod.modeling.backbone import vgg
from sfod.modeling.layers import Layer
from sfod.modeling.meta_arch.da_faster import DAFasterRCNN
from sfod.modeling.meta_arch.learner import Learner
from sfod.modeling.meta_arch.mean_teacher import MeanTeacherRCNN
from sfod.modeling.meta_arch.step import Step, Term
from sfod.modeling.norms import statistics_loss

__all__ = [
    "DAFasterRCNN",
    "Layer",
    "Learner",
    "MeanTeacherRCNN",
    "Step",
    "Term",
    "TimmClassifier",
    "adapters",
    "detection_losses",
    "discriminators",
    "statistics_loss",
    "vgg",
]
