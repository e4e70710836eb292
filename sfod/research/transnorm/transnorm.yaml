# TransNorm under DANN: more weight on the channels that transfer.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  DATA: both
  LAYERS: {transnorm: {}}
  LOSSES: {domain_adversarial: {}}
