# G-SFDA: cluster the target's neighbours, and freeze the source's units.
_BASE_: ../../recipes/_test_time.yaml
TASKS: {detection: {}, classification: {}}
SFOD:
  PREPARATION: gsfda_source
  LAYERS: {domain_attention: {}}
  LOSSES: {local_structure: {}}
