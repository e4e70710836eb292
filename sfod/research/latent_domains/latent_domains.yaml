# Latent domains: cluster the source by style, and hide the cluster.
_BASE_: ../../recipes/_with_source.yaml
TASKS: {classification: {}}
SFOD:
  LAYERS: {latent_domains: {weight: 0.5}}
