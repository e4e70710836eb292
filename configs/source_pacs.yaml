# The source classifier on PACS's photos.
_BASE_: models/resnet18.yaml
MODEL:
  WEIGHTS: timm://resnet18.tv_in1k
DATASETS:
  TRAIN: [pacs/photo]
  TEST: [pacs/photo]
SFOD:
  RECIPE: source
SOLVER: {MAX_ITER: 80, WARMUP_ITERS: 10}
OUTPUT_DIR: output/source_pacs
