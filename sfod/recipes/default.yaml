# Target statistics, then a mean teacher with soft labels and the super-target view.
_BASE_: _teacher_student.yaml
SFOD:
  METHOD:
    guarded: {}
  VIEWS:
    rescale: {scale: [0.7, 1.0]}
    super_target: {beta: [0.6, 1.0]}
    noise: {std: 0.02}
  LABELER:
    threshold: {score: 0.5, ignore_above: 0.1}
  LOSSES:
    pseudo_boxes: {heads: false}
    soft_pseudo_label: {background: true}
    soft_boxes: {}
