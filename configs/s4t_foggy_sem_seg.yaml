# Segmentation from Cityscapes to Foggy Cityscapes 0.02, source-free.
_BASE_: models/r50_sem_seg.yaml
MODEL:
  WEIGHTS: output/source_cityscapes_sem_seg/model_final.pth
DATASETS:
  TEST: [foggy_cityscapes_0.02_sem_seg_val]
SFOD:
  RECIPE: s4t
  TARGET: [foggy_cityscapes_0.02_sem_seg_train]
OUTPUT_DIR: output/s4t_foggy_sem_seg
