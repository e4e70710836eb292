# The source detector: ResNet-50-C4 on clear Cityscapes.
_BASE_: models/r50_c4.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [cityscapes_val]
SFOD:
  RECIPE: source
OUTPUT_DIR: output/source_cityscapes_r50_c4
