# Supervised training with strong views and a moving average. It needs labelled images.
SFOD:
  EMA: 0.999
  VIEWS:
    color_jitter: {hue: 0.1}
    grayscale: {}
    blur: {}
SOLVER:
  LR_SCHEDULER_NAME: WarmupCosineLR
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: norm, CLIP_VALUE: 10.0}
# From a trained model, it takes a tenth of the rate and keeps the norm statistics.
TASKS:
  detection: &dense
    SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.01, MAX_ITER: 24000, WARMUP_ITERS: 500}
    FINE_TUNING:
      SOLVER: {BASE_LR: 0.001}
      SFOD: {NORM: {BATCH_STATISTICS: false}}
  segmentation: *dense
  classification:
    SOLVER: {IMS_PER_BATCH: 32, BASE_LR: 0.005, MAX_ITER: 2000, WARMUP_ITERS: 100}
    FINE_TUNING:
      SOLVER: {BASE_LR: 0.0005}
      SFOD: {NORM: {BATCH_STATISTICS: false}}
