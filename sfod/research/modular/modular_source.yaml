# Source training for `modular`: blocks mixed from shared templates.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {modular_blocks: {}}
