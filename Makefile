PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
# Further requirements for the environment, such as torch==2.11.0.
PINS ?=
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.ready
RANKS = $(shell $(BIN)/python -c "import torch; print(max(2, torch.cuda.device_count()))")

.PHONY: demo test lint setup

demo: $(READY)
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) examples/demo.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

# A change to the C++ sources rebuilds them.
$(READY): pyproject.toml setup.py $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package shardloss -e ".[$(EXTRAS)]" $(PINS)
	touch $@
