# BUFR: restore the source's feature histograms, unfreezing one block at a time.
_BASE_: ../../recipes/_test_time.yaml
SFOD:
  PREPARATION: erm  # any source training with sfod records the histograms
  METHOD: {bottom_up: {}}
  SCOPE: backbone
  LOSSES: {feature_restoration: {}}
TASKS:
  detection:
  segmentation:
  classification:
    SOLVER: {BASE_LR: 0.003, MAX_ITER: 40}
