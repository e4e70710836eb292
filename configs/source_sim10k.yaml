# The source detector: cars in Sim10k.
_BASE_: models/r50_fpn.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
  ROI_HEADS: {NUM_CLASSES: 1}
DATASETS:
  TRAIN: [sim10k_train]
  TEST: [cityscapes_val]
SFOD:
  RECIPE: source
  CLASSES: [car]
OUTPUT_DIR: output/source_sim10k
