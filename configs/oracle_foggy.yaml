# The upper bound: source training on the labels of Foggy Cityscapes 0.02.
_BASE_: models/r50_fpn.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
DATASETS:
  TRAIN: [foggy_cityscapes_0.02_train]
  TEST: [foggy_cityscapes_0.02_val]
SFOD:
  RECIPE: source
OUTPUT_DIR: output/oracle_foggy
