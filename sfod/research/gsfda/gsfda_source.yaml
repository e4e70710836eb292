# Source training for `gsfda`: a mask over the bottleneck for each domain.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {detection: {}, classification: {}}
SFOD:
  LAYERS: {domain_attention: {}}
