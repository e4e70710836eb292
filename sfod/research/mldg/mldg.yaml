# MLDG: a step on some source domains must also help the others.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LOSSES: {meta_learning: {weight: 0.5}}
