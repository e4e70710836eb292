# SENTRY without its source loss: entropy down where a committee of views agrees, up elsewhere.
_BASE_: _test_time.yaml
SFOD:
  LOSSES:
    selective_entropy: {}
    information_entropy: {weight: 0.1}
TASKS:
  detection: &photometric
    SFOD:
      COMMITTEE_VIEWS: {color_jitter: {p: 1.0}, blur: {}}
  segmentation: *photometric
  classification:
    SFOD:
      COMMITTEE_VIEWS: {rand_augment: {operations: 3, magnitude: 2}}
