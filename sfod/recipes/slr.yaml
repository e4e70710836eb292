# SLR: the soft likelihood ratio with class-distribution matching, on the norm layers.
_BASE_: _test_time.yaml
SFOD:
  LOSSES:
    soft_likelihood_ratio: {weight: 0.025}
    class_distribution: {momentum: 0.9}
