# Target norm statistics where they help, then self-training on labels fused from two views.
_BASE_: _teacher_student.yaml
SFOD:
  METHOD:
    guarded: {}
  VIEWS:
    # Towards and away from the mean image, so that on average the student sees the target.
    super_target: {beta: [0.6, 1.5]}
    focus: {}
    rescale: {scale: [0.7, 1.25]}
    # No brightness: on a pale image it would dwarf the contrast that is left.
    color_jitter: {brightness: 0.0, contrast: 0.3, saturation: 0.3}
    noise: {std: 0.02}
  LABELER:
    threshold: {score: 0.25, ignore_above: 0.1}
  LOSSES:
    # The heads learn each box's score, so that a low-scoring object is not taught as background.
    scored_boxes: {}
    pseudo_boxes: {heads: false}
  FROZEN: [res5]
  SURVEY_IMAGES: 64
  EMA: 0.99  # the starting weights keep a third of the average; with less, rare classes are lost
  STRETCH: true
SOLVER: {BASE_LR: 0.0002, MAX_ITER: 100, WARMUP_ITERS: 10, LR_SCHEDULER_NAME: WarmupCosineLR}
