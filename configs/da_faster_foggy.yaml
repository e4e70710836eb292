# DA-Faster from Cityscapes to Foggy Cityscapes 0.02, with the scale-aware settings for FPN.
_BASE_: models/r50_fpn.yaml
MODEL:
  META_ARCHITECTURE: DAFasterRCNN
  WEIGHTS: timm://resnet50.tv_in1k
  BACKBONE: {FREEZE_AT: 2}
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 256}
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [foggy_cityscapes_0.02_val]
SFOD:
  RECIPE: da_faster
  TARGET: [foggy_cityscapes_0.02_train]
  LOSSES:
    image_alignment: {weight: 1.0, reversal: 0.01}
    instance_alignment: {weight: 1.0, reversal: 0.1}
    alignment_consistency: {weight: 1.0, image_scale: 0.001, instance_scale: 0.01}
SOLVER: {BASE_LR: 0.0025, WEIGHT_DECAY: 0.0001, MAX_ITER: 60000, STEPS: [30000, 40000]}
OUTPUT_DIR: output/da_faster_foggy
