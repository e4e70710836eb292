# mDA: norm statistics for latent source domains, and entropy on the target.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  DATA: both
  LAYERS: {mda: {}}
  LOSSES: {entropy: {weight: 0.1}}
