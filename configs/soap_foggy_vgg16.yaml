# SOAP on VGG-16 with the settings of its authors' code, except that the teacher runs without
# dropout and the run is guarded. The length is sfod's: seven epochs, slower after six.
_BASE_: models/vgg16.yaml
MODEL:
  META_ARCHITECTURE: MeanTeacherRCNN
  WEIGHTS: output/source_cityscapes_vgg16/model_final.pth
DATASETS:
  TEST: [foggy_cityscapes_0.02_val]
SFOD:
  RECIPE: soap
  TARGET: [foggy_cityscapes_0.02_train]
SOLVER: {MAX_ITER: 5200, STEPS: [4460]}
OUTPUT_DIR: output/soap_foggy_vgg16
