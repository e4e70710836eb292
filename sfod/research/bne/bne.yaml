# Batch-norm embeddings: weigh each source's statistics by its distance from the image.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LAYERS: {bne: {}}
