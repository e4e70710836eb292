# SagNet: learn from content under random styles, and unlearn style.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {detection: {}, classification: {}}
SFOD:
  LAYERS: {sagnet: {}}
