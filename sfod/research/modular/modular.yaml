# Modular blocks: adapt only their mixtures, by information maximisation.
_BASE_: ../../recipes/_test_time.yaml
SFOD:
  PREPARATION: modular_source
  SCOPE: none
  LAYERS: {modular_blocks: {}}
  LOSSES: {information_maximization: {}}
  LOSS_LR: 0.1
