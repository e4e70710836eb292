# The demo's source detector: from random weights, with rescaling only, like most users' models.
_BASE_: detector.yaml
DATASETS: {TRAIN: [cityscapes_train], TEST: [cityscapes_val]}
SFOD:
  CLASSES: [person, car, truck, bus]
  OPTIMIZER: adamw
  VIEWS: {rescale: {scale: [0.7, 1.0]}}
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.002
  MAX_ITER: 800
  WARMUP_ITERS: 50
  LR_SCHEDULER_NAME: WarmupCosineLR
