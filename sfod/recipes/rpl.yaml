# RPL: pseudo-labels under the generalised cross-entropy, on the norm layers.
_BASE_: _test_time.yaml
SFOD:
  LOSSES:
    generalized_cross_entropy: {q: 0.8}
