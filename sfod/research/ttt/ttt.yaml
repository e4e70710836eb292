# TTT: keep training the shared stages to predict rotations, on the target.
_BASE_: ../../recipes/_test_time.yaml
SFOD:
  PREPARATION: ttt_source
  SCOPE: all
  OPTIMIZER: sgd
  NORM: {BATCH_STATISTICS: false}
  LAYERS: {rotation_head: {}}
  ONLINE_STEPS: 1
SOLVER: {BASE_LR: 0.001, MOMENTUM: 0.0}
