"""Finding the parts of a model by their names."""

from torch import nn
from torchvision.models.detection import FasterRCNN

from sfod.modeling.adapters.parts import class_score_parameters


def test_an_rpns_objectness_is_no_class_score():
    backbone = nn.Conv2d(3, 1, 1)
    backbone.out_channels = 1
    model = FasterRCNN(backbone, num_classes=3)
    scores = model.roi_heads.box_predictor.cls_score
    assert set(class_score_parameters(model)) == {scores.weight, scores.bias}
