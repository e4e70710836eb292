# S4T: self-training on the pixels or RoIs that are confident, or agree across a crop.
_BASE_: _test_time.yaml
SFOD:
  VIEWS:
    color_jitter: {p: 1.0}
    crop: {area: [0.25, 0.5]}
  LOSSES:
    selective_self_training: {diversity_weight: 1.5}  # with less, the rare classes fade
TASKS:
  detection:
  segmentation:
    SOLVER: {BASE_LR: 0.002}
