# Target statistics as far as they help, then a mean teacher with soft labels, guarded.
_BASE_: _teacher_student.yaml
SFOD:
  METHOD:
    guarded: {}
  VIEWS:
    rescale: {scale: [0.7, 1.0]}
    # Both ways, so that the student's images stay centred on the target's.
    super_target: {beta: [0.6, 1.5]}
    noise: {std: 0.02}
  # Soft labels do not teach the objects that the teacher doubts as background.
  LOSSES:
    soft_pseudo_label: {background: true}
    soft_boxes: {}
