# The source detector: ResNet-50-FPN on clear Cityscapes.
_BASE_: models/r50_fpn.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [cityscapes_val]
SFOD:
  RECIPE: source
OUTPUT_DIR: output/source_cityscapes
