# SHOT: information maximisation and centroid pseudo-labels, with the head frozen.
_BASE_: _test_time.yaml
SFOD:
  SCOPE: backbone
  OPTIMIZER: sgd
  NORM: {BLEND: 1.0}  # the first centroids are taken under the target's statistics
  LOSSES:
    information_maximization: {}
    centroid_pseudo_label: {weight: 0.3, refresh_period: 30}
SOLVER: {NESTEROV: true, WEIGHT_DECAY: 0.001, LR_SCHEDULER_NAME: WarmupCosineLR}
TASKS:
  detection:
    SOLVER: {BASE_LR: 0.0001}
  segmentation:
    SOLVER: {BASE_LR: 0.0001}
  classification:
    SOLVER: {BASE_LR: 0.002, MAX_ITER: 45}
    SFOD:
      SURVEY_IMAGES: 2000
