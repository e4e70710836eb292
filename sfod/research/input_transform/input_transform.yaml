# SLR with its learned input transformation, and the top stage frozen.
_BASE_: ../../recipes/slr.yaml
SFOD:
  LAYERS: {input_transform: {}}
  FROZEN: [res5]
