# CORAL: equal feature means and covariances across the source domains.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LOSSES: {domain_coral: {}}
