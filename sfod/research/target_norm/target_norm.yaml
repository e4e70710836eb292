# Target-specific normalisation: each test batch by its own statistics. No training.
SFOD:
  LAYERS: {test_statistics: {}}
SOLVER: {MAX_ITER: 0}
TASKS:
  classification:
  segmentation:
  detection:
    SFOD:
      LAYERS: {test_statistics: {share: 0.5, companions: 4}}
