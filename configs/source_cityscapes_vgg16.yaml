# The source detector: VGG-16 on clear Cityscapes.
_BASE_: models/vgg16.yaml
MODEL:
  WEIGHTS: timm://vgg16.tv_in1k
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [cityscapes_val]
SFOD:
  RECIPE: source
SOLVER: {BASE_LR: 0.004}
OUTPUT_DIR: output/source_cityscapes_vgg16
