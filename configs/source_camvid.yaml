# The source segmenter on CamVid by day.
_BASE_: models/r18_sem_seg.yaml
MODEL:
  WEIGHTS: timm://resnet18.tv_in1k
DATASETS:
  TRAIN: [camvid/day_train]
  TEST: [camvid/day_val]
SFOD:
  RECIPE: source
  CLASSES: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  OPTIMIZER: adamw
  # Without colour views, like most trained models, so that dusk is a shift.
  VIEWS: {color_jitter: null, grayscale: null, blur: null}
SOLVER: {IMS_PER_BATCH: 4, BASE_LR: 0.002, MAX_ITER: 800, WARMUP_ITERS: 30}
OUTPUT_DIR: output/source_camvid
