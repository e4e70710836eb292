# DDAIG: also train on images changed to fool a domain classifier.
_BASE_: ../../recipes/_with_source.yaml
SFOD:
  LOSSES: {adversarial_images: {}}
