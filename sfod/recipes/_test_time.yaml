# What the recipes that train the norm layers under batch statistics share.
# They collapse when they run long, so the schedules are short.
SFOD:
  SCOPE: norm
  OPTIMIZER: adamw
  NORM: {BATCH_STATISTICS: true}
SOLVER:
  WEIGHT_DECAY: 0.0
  WARMUP_ITERS: 0
  STEPS: []
  CHECKPOINT_PERIOD: 100
TASKS:
  detection:
    SOLVER: {IMS_PER_BATCH: 4, BASE_LR: 0.00025, MAX_ITER: 30}
  segmentation:
    SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.00025, MAX_ITER: 20}
  classification:
    SOLVER: {IMS_PER_BATCH: 64, BASE_LR: 0.001, MAX_ITER: 25}
