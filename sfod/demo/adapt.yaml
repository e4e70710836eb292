# configs/sfod_foggy.yaml for the demo's detector.
_BASE_: detector.yaml
DATASETS: {TEST: [foggy_cityscapes_0.02_val]}
SFOD:
  RECIPE: default
  TARGET: [foggy_cityscapes_0.02_train]
SOLVER: {MAX_ITER: 100}
