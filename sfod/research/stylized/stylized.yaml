# Stylised training images, by AdaIN.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  VIEWS: {stylize: {}}
