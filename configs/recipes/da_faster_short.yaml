# DA-Faster as a short fine-tuning of a trained detector, for `sfod adapt --method`.
# The discriminators must learn within a few dozen steps: they are small, start from larger
# weights and have their own Adam.
SFOD:
  RECIPE: da_faster
  OPTIMIZER: adamw
  LOSS_LR: 0.003
  IMAGE_DISCRIMINATOR: {pointwise: {hidden: 64, std: 0.05}}
  INSTANCE_DISCRIMINATOR: {mlp: {hidden: [128, 128]}}
SOLVER:
  BASE_LR: 0.00003
  MAX_ITER: 120
  WARMUP_ITERS: 10
  LR_SCHEDULER_NAME: WarmupCosineLR
