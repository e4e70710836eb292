# SRM: gate each residual branch by its style.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {srm: {}}
