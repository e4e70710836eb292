# The plain mean teacher: hard pseudo-labels above 0.8, and strong colour views.
_BASE_: _teacher_student.yaml
SFOD:
  VIEWS:
    color_jitter: {}
    grayscale: {}
    blur: {}
  LABELER:
    threshold: {score: 0.8}
  LOSSES:
    pseudo_boxes: {}
