# OVANet: one-vs-all heads that reject unknown classes. It needs the source images.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {classification: {}}
SFOD:
  DATA: both
  LAYERS: {open_head: {}}
