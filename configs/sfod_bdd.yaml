# Cityscapes to BDD100K daytime, source-free: ResNet-50-FPN, consensus labels, super target.
_BASE_: models/r50_fpn.yaml
MODEL:
  META_ARCHITECTURE: MeanTeacherRCNN
  WEIGHTS: output/source_cityscapes/model_final.pth
DATASETS:
  TEST: [bdd100k_daytime_val]
SFOD:
  RECIPE: default
  TARGET: [bdd100k_daytime_train]
SOLVER: {MAX_ITER: 2000, WARMUP_ITERS: 100}
OUTPUT_DIR: output/sfod_bdd
