# detectron2's Semantic FPN on a ResNet-50, for Cityscapes' 19 classes.
_BASE_: r50_fpn.yaml
MODEL:
  META_ARCHITECTURE: SemanticSegmentor
  SEM_SEG_HEAD: {NUM_CLASSES: 19}
