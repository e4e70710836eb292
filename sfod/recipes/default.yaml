# Target statistics as far as they help, then a mean teacher with soft labels, guarded.
_BASE_: _teacher_student.yaml
SFOD:
  METHOD:
    guarded: {}
  VIEWS:
    rescale: {scale: [0.7, 1.0]}
    super_target: {beta: [0.7, 1.0]}
  # No hard labels, even for the RPN: they teach the objects that the teacher misses as background.
  LOSSES:
    soft_pseudo_label: {background: true}
    soft_boxes: {}
