# Latent domains: cluster the source by style, and align the clusters.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {classification: {}}
SFOD:
  LAYERS: {latent_domains: {weight: 0.5}}
