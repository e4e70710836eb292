# SagNet: train under randomised styles, against a style classifier.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {detection: {}, classification: {}}
SFOD:
  LAYERS: {sagnet: {}}
