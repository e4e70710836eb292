# CamVid day to dusk, source-free.
_BASE_: models/r18_sem_seg.yaml
MODEL:
  WEIGHTS: output/source_camvid/model_final.pth
DATASETS:
  TEST: [camvid/dusk_val]
SFOD:
  RECIPE: s4t
  TARGET: [camvid/dusk_train]
OUTPUT_DIR: output/adapt_camvid
