# Target norm statistics where they help, then self-training on the teachers' fused boxes.
_BASE_: _teacher_student.yaml
SFOD:
  METHOD:
    guarded: {}
  TEACHERS:
    views: {}
    ema: {}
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
  # A shift in light or weather is undone best in the first stages. The later ones know the objects.
  LR_FACTORS: {stem: 3, res2: 3, res3: 3}
  FROZEN: [res5]
  SURVEY_IMAGES: 64
  EMA: 0.99
  EPOCHS: 2
  STRETCH: true
SOLVER: {BASE_LR: 0.0001, MAX_ITER: 600, WARMUP_ITERS: 10, LR_SCHEDULER_NAME: WarmupCosineLR}
TASKS:
  detection:
    # Such a detector learns by its own losses, which take only hard labels.
    WITHOUT_FEATURES:
      SFOD:
        TEACHERS: {ema: null}
        VIEWS:
          super_target: null
          focus: null
          rescale: {scale: [0.9, 1.4]}  # DETR loses AP if it trains on smaller images
          blur: {p: 1.0, sigma: [0.1, 3.0]}  # so that the student sees less than its teacher saw
        LABELER:
          calibrated: {}
        LOSSES:
          scored_boxes: null
          pseudo_boxes: {heads: true}
        LR_FACTORS: {stem: 0, res2: 0, res3: 0}  # they still learn to undo haze
        # Hard labels teach every missed object as background, and so every class that the target
        # never shows. Both of these keep what the source model knew.
        FROZEN: [class_scores]
        START_FRACTION: 0.5
      SOLVER: {BASE_LR: 0.00002}
