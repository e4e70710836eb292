# Source training for `gta`: a head for each augmentation group, and a refining auto-encoder.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {segmentation: {}}
SFOD:
  LAYERS: {head_ensemble: {}}
  LOSS_LR: 0.0005
