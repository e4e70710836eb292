# PACS photo to sketch, source-free. As in SHOT, the unlabelled images are also those scored.
_BASE_: models/resnet18.yaml
MODEL:
  WEIGHTS: output/source_pacs/model_final.pth
DATASETS:
  TEST: [pacs/sketch]
SFOD:
  RECIPE: shot
  TARGET: [pacs/sketch]
OUTPUT_DIR: output/adapt_pacs
