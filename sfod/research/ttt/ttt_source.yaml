# Source training for `ttt`: the task and a rotation head together.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {rotation_head: {}}
