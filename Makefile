PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
# Requirements that replace those of constraints.txt, such as torch==2.11.0.
PINS ?=
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.ready
RANKS = $(shell $(BIN)/python -c "import torch; print(max(2, torch.cuda.device_count()))")

.PHONY: demo test lint setup

demo: $(READY)
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) examples/demo.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not (slow or exhaustive)" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

# A change to the C++ sources rebuilds them.
$(READY): pyproject.toml constraints.txt setup.py $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	awk -F '[<>=!~]' -v pins=" $(PINS)" 'pins !~ "[^a-z-]" $$1 "[<>=!~]"' constraints.txt >$(VENV)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraints $(VENV)/constraints.txt \
		--reinstall-package shardloss -e ".[$(EXTRAS)]" $(PINS)
	touch $@
