# The compiled dependencies. `pip install .` adds the rest (pyproject.toml).
name: sfod
channels:
  - conda-forge
dependencies:
  - python >=3.13,<3.15  # the solver takes 3.14 once conda-forge's detectron2 does
  - detectron2 >=0.6,<0.7
  - pytorch >=2.9,<2.16
  - torchvision >=0.25,<1
  - pip
