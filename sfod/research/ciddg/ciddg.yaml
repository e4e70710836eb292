# CIDDG: adversarial alignment of the source domains, class by class.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LOSSES: {conditional_adversarial: {weight: 0.5}}
