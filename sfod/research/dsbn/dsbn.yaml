# DSBN's second stage: self-training on the target's branch, from the first's labels.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  DATA: both
  PREPARATION: dsbn_source
  EMA: 1.0
  LOSSES: {blended_pseudo_label: {background: true}}
