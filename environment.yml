# The compiled dependencies. `pip install .` adds the rest (pyproject.toml).
name: sfod
channels:
  - conda-forge
dependencies:
  - python >=3.12,<3.13
  - detectron2 >=0.6,<0.7
  - pytorch >=2.6,<3
  - torchvision >=0.21,<1
  - pip
