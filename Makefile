# The version in .python-version if it is installed, since ONNX Runtime has no build for a newer one.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
DATA ?= data
NOTEBOOKS ?= notebooks/*.ipynb
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: train test lint bench gpu notebooks

train: $(VENV)/.core
	$(BIN)/python experiment.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(INSTALL) ctranslate2 trl
	$(BIN)/python benchmarks/run.py $(DATA) $(SUITES)

gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python benchmarks/run.py $(DATA) gpu

notebooks: $(VENV)/.dev
	$(BIN)/python notebooks/renew.py $(NOTEBOOKS)

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

# The tests port labml_nn's own experiments. Its dependencies include torchtext, which cannot be imported any more.
$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps labml-nn
	touch $@
