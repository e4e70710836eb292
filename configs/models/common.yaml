# What the Cityscapes detectors share: eight classes, a short side of 600, timm's ImageNet input.
# Batch norm stays live in every layer, so that checkpoints hold statistics that can be adapted.
VERSION: 2
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {FREEZE_AT: 0}
  RESNETS: {DEPTH: 50, NORM: BN, STRIDE_IN_1X1: false}
  ROI_HEADS: {NUM_CLASSES: 8}
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [600]
  MAX_SIZE_TRAIN: 1200
  MIN_SIZE_TEST: 600
  MAX_SIZE_TEST: 1200
