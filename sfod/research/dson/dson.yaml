# DSON: each source domain learns its mix of batch and instance norm.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {dson: {start: 0.9}}  # the paper starts at 0.5, which a short run cannot recover from
