# Faster R-CNN, VGG-16 without batch norm. Its backbone and box head need `import sfod`.
_BASE_: common.yaml
MODEL:
  BACKBONE: {NAME: vgg16}
  RPN: {IN_FEATURES: [conv5], POST_NMS_TOPK_TEST: 300}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [conv5], BATCH_SIZE_PER_IMAGE: 256}
  ROI_BOX_HEAD: {NAME: VGGBoxHead, NUM_FC: 2, FC_DIM: 4096, POOLER_RESOLUTION: 7}
