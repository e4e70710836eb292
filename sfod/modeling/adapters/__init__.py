"""One adapter for each kind of model, registered under its meta-architecture's name."""

from sfod.modeling.adapters import fcos, huggingface, torchvision
from sfod.modeling.adapters.classifier import ClassifierPass
from sfod.modeling.adapters.detector import DetectorPass
from sfod.modeling.adapters.interface import Pass, Passes
from sfod.modeling.adapters.rcnn import RCNNPass
from sfod.modeling.adapters.retinanet import RetinaNetPass
from sfod.modeling.adapters.segmenter import SegmenterPass

__all__ = [
    "ClassifierPass",
    "DetectorPass",
    "Pass",
    "Passes",
    "RCNNPass",
    "RetinaNetPass",
    "SegmenterPass",
    "fcos",
    "huggingface",
    "torchvision",
]
