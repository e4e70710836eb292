# The source segmenter on clear Cityscapes.
_BASE_: models/r50_sem_seg.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
DATASETS:
  TRAIN: [cityscapes_sem_seg_train]
  TEST: [cityscapes_sem_seg_val]
SFOD:
  RECIPE: source
OUTPUT_DIR: output/source_cityscapes_sem_seg
