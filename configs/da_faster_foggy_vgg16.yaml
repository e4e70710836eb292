# DA-Faster from Cityscapes to Foggy Cityscapes 0.02 on VGG-16. The schedule and the two alignment
# weights are those of the authors' Caffe release. That release also gives the instance
# discriminator ten times the learning rate, which this does not. It lacks the paper's consistency
# term, which follows the PyTorch port that the authors link to.
_BASE_: models/vgg16.yaml
MODEL:
  META_ARCHITECTURE: DAFasterRCNN
  WEIGHTS: timm://vgg16.tv_in1k
DATASETS:
  TRAIN: [cityscapes_train]
  TEST: [foggy_cityscapes_0.02_val]
SFOD:
  RECIPE: da_faster
  TARGET: [foggy_cityscapes_0.02_train]
  LOSSES:
    instance_alignment: {weight: 0.1}
OUTPUT_DIR: output/da_faster_foggy_vgg16
