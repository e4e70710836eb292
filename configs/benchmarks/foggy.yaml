# For `sfod compare`: Cityscapes to Foggy Cityscapes 0.02, from the result of source_cityscapes.yaml.
_BASE_: ../models/r50_fpn.yaml
MODEL:
  WEIGHTS: output/source_cityscapes/model_final.pth
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [foggy_cityscapes_0.02_val]
SFOD:
  TARGET: [foggy_cityscapes_0.02_train]
