# detectron2's Semantic FPN on a ResNet-18, for CamVid's eleven classes at 256x192.
MODEL:
  META_ARCHITECTURE: SemanticSegmentor
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_resnet_fpn_backbone, FREEZE_AT: 0}
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
    NORM: BN
    STRIDE_IN_1X1: false
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN: {IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 64}
  SEM_SEG_HEAD: {NUM_CLASSES: 11, CONVS_DIM: 64}
INPUT: {FORMAT: RGB, MIN_SIZE_TRAIN: [192], MIN_SIZE_TEST: 192}
