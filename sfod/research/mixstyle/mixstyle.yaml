# MixStyle: mix the images' feature statistics in training.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {mixstyle: {}}
