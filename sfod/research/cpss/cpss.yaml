# Cross-Patch Style Swap's second stage: self-training on each class's top half.
_BASE_: ../../recipes/_test_time.yaml
TASKS: {detection: {}, segmentation: {}}
SFOD:
  PREPARATION: cpss_source
  SCOPE: all
  EMA: 1.0
  LAYERS: {patch_style_swap: {}}
  VIEWS: {color_jitter: {p: 0.5}, blur: {}, grayscale: {}}
  LOSSES: {classwise_pseudo_label: {share: 0.5, cap: 0.9, background: true}}
SOLVER: {BASE_LR: 0.00005}
