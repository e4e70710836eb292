# SENTRY without its source loss: entropy down where a committee of views agrees, up elsewhere.
_BASE_: _test_time.yaml
SFOD:
  LOSSES:
    selective_entropy: {}
    information_entropy: {weight: 0.1}
TASKS:
  detection: &photometric
    SOLVER: {IMS_PER_BATCH: 2, MAX_ITER: 20}  # each image goes through four times
    SFOD:
      COMMITTEE_VIEWS: {color_jitter: {p: 1.0}, blur: {}}
  segmentation: *photometric
  classification:
    SOLVER: {IMS_PER_BATCH: 16, MAX_ITER: 35}
    SFOD:
      COMMITTEE_VIEWS: {rand_augment: {operations: 3, magnitude: 2}}
