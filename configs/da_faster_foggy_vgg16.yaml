# DA-Faster from Cityscapes to Foggy Cityscapes 0.02 on VGG-16, as in its paper.
_BASE_: models/vgg16.yaml
MODEL:
  META_ARCHITECTURE: DAFasterRCNN
  WEIGHTS: timm://vgg16.tv_in1k
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [foggy_cityscapes_0.02_val]
SFOD:
  RECIPE: da_faster
  TARGET: [foggy_cityscapes_0.02_train]
OUTPUT_DIR: output/da_faster_foggy_vgg16
