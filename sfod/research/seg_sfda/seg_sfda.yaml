# SFDA for segmentation: distillation on generated images, and easy and hard patches.
_BASE_: ../../recipes/_test_time.yaml
SFOD:
  SCOPE: all
  NORM: {REQUIRED: true}
  LOSS_LR: 0.002
  LOSSES: {maximum_squares: {}, generated_distillation: {}}
SOLVER: {BASE_LR: 0.00002}
TASKS:
  detection:
  segmentation:
    SFOD:
      LOSSES: {easy_hard_patches: {}}
