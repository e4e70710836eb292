BIN := .venv/bin
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
PYTHON ?= python$(shell cat .python-version)
DETECTRON2 ?= git+https://github.com/facebookresearch/detectron2.git

.PHONY: install demo test lint list

install: .venv/.installed

demo: install
	$(BIN)/sfod demo

test: install
	$(BIN)/python -m pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

list: install
	$(BIN)/python -m sfod.cli.listing > sfod_cli/list.txt

.venv/.detectron2:
ifneq ($(CONDA),)
	$(CONDA) env create --yes --quiet --prefix "$(CURDIR)/.venv" --file environment.yml
else
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch<2.16" torchvision setuptools wheel ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation "$(DETECTRON2)"
endif
	touch $@

.venv/.installed: .venv/.detectron2 pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
