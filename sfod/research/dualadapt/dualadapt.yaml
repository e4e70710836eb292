# DualAdapt: a labelled server and unlabelled clients that exchange no image.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {classification: {}}
SFOD:
  DATA: both
  METHOD: {federated: {}}
  LAYERS: {local_classifiers: {}}
  NORM: {BATCH_STATISTICS: false}  # the parties would mix theirs
  LOSS_LR: 0.0005
