# Cross-Patch Style Swap's first stage: source training with swapped styles.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {patch_style_swap: {}}
  VIEWS: {color_jitter: {p: 0.5}, blur: {}, grayscale: {}}
