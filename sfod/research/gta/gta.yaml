# Generalize-then-Adapt: rounds of self-training on each class's top third.
_BASE_: ../../recipes/_test_time.yaml
SFOD:
  METHOD: {rounds: {}}
  SCOPE: backbone
  FROZEN: [stem, res2]
  EMA: 1.0
  LOSSES: {classwise_pseudo_label: {share: 0.333, cap: 1.0, background: true}}
SOLVER: {BASE_LR: 0.00005}
TASKS:
  detection:
  segmentation:
    SFOD: {PREPARATION: gta_source, FROZEN: [stem, res2, res3, res5]}
