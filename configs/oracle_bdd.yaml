# The upper bound: source training on the labels of BDD100K daytime.
_BASE_: models/r50_fpn.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
DATASETS:
  TRAIN: [bdd100k_daytime_train]
  TEST: [bdd100k_daytime_val]
SFOD:
  RECIPE: source
OUTPUT_DIR: output/oracle_bdd
