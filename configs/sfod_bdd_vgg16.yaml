# Cityscapes to BDD100K daytime, source-free: VGG-16, consensus labels, super target.
_BASE_: models/vgg16.yaml
MODEL:
  META_ARCHITECTURE: MeanTeacherRCNN
  WEIGHTS: output/source_cityscapes_vgg16/model_final.pth
DATASETS:
  TEST: [bdd100k_daytime_val]
SFOD:
  RECIPE: default
  TARGET: [bdd100k_daytime_train]
SOLVER: {MAX_ITER: 2000, WARMUP_ITERS: 100}
OUTPUT_DIR: output/sfod_bdd_vgg16
