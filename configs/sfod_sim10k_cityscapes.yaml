# Sim10k to Cityscapes, cars only, source-free.
_BASE_: models/r50_fpn.yaml
MODEL:
  META_ARCHITECTURE: MeanTeacherRCNN
  WEIGHTS: output/source_sim10k/model_final.pth
  ROI_HEADS: {NUM_CLASSES: 1}
DATASETS:
  TEST: [cityscapes_val]
SFOD:
  RECIPE: default
  TARGET: [cityscapes_train]
SOLVER: {MAX_ITER: 2000, WARMUP_ITERS: 100}
OUTPUT_DIR: output/sfod_sim10k_cityscapes
