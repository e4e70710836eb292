# Target projection: classify the nearest generated source feature.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {classification: {}}
SFOD:
  LAYERS: {target_projection: {}}
  SURVEY_IMAGES: 1000
