# DSBN's first stage: a batch norm for each domain, under MSTN's alignment.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  DATA: both
  LAYERS: {dsbn: {}}
  LOSSES: {domain_adversarial: {}, centroid_alignment: {}}
