# DA-Faster: adversarial alignment at two levels. It needs the labelled source images.
# The loss weights are those of the PyTorch port that the authors link to.
TASKS:
  detection:
MODEL: {META_ARCHITECTURE: DAFasterRCNN}
SFOD:
  DATA: both
  NORM: {BATCH_STATISTICS: false}
  IMAGE_DISCRIMINATOR: {pointwise: {}}
  INSTANCE_DISCRIMINATOR: {mlp: {}}
  LOSSES:
    image_alignment: {weight: 1.0, reversal: 0.1}
    instance_alignment: {weight: 1.0, reversal: 0.1}
    alignment_consistency: {weight: 0.1, image_scale: 0.1, instance_scale: 0.1}
SOLVER:
  IMS_PER_BATCH: 1  # from each domain
  BASE_LR: 0.001
  WEIGHT_DECAY: 0.0005
  MAX_ITER: 70000
  STEPS: [50000]
  WARMUP_ITERS: 500
  CHECKPOINT_PERIOD: 1000
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: norm, CLIP_VALUE: 10.0}
