# MMD: equal feature distributions across the source domains.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LOSSES: {domain_mmd: {}}
