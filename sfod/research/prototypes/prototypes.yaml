# Domain prototypes: the classifier reads an embedding of its batch's domain.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {classification: {}}
SFOD:
  LAYERS: {domain_prototypes: {}}
