# AdaBN: the target's batch-norm statistics, and no training.
SFOD:
  NORM: {BLEND: 1.0, REQUIRED: true}
SOLVER: {IMS_PER_BATCH: 4}
