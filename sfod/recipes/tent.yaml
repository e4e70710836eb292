# TENT: entropy minimisation on the norm layers.
_BASE_: _test_time.yaml
SFOD:
  LOSSES:
    entropy: {}
