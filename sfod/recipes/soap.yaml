# SOAP: image-, instance- and category-level consistency with the super target.
# The settings are those of the authors' code for VGG-16, with a shorter schedule.
TASKS:
  detection:
MODEL: {META_ARCHITECTURE: MeanTeacherRCNN}
SFOD:
  NORM: {BATCH_STATISTICS: false}
  EMA: 0.99
  ROIS: 300
  LOSS_LR: 0.001
  VIEWS:
    super_target: {beta: 0.8, estimator: running}
  IMAGE_DISCRIMINATOR: {patch: {hidden: [64]}}
  INSTANCE_DISCRIMINATOR: {linear: {shared: true}}
  LOSSES:
    # SOAP weighs the sum over the two domains by 0.1; these losses are the mean.
    image_alignment: {weight: 0.2, reversal: 0.1}
    instance_alignment: {weight: 0.2, reversal: 0.1}
    soft_pseudo_label: {weight: 0.1, background: true}
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0005
  MAX_ITER: 500
  WARMUP_ITERS: 0
  STEPS: []
  CHECKPOINT_PERIOD: 100
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: norm, CLIP_VALUE: 10.0}
