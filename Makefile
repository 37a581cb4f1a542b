PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
# Requirements that replace those of constraints.txt, such as torch==2.11.0.
PINS ?=
CONSTRAINTS ?= constraints.txt
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.ready
RANKS = $(shell $(BIN)/python -c "import torch; print(max(2, torch.cuda.device_count()))")

# The tests start many processes, and each would otherwise compile torch's Python anew.
unexport PYTHONDONTWRITEBYTECODE

QUICK := -m "not (slow or exhaustive)"
TWO_WORKERS := -n 2 --dist worksteal
ON_CPUS := CUDA_VISIBLE_DEVICES=
# One worker on cards, since two jobs' collectives on the same card can block each other.
ifeq ($(wildcard /dev/nvidiactl /dev/kfd),)
ON_GPUS := CUDARUN_DEVICES=4 tests/emulator/cudarun/run
GPU_WORKERS := $(TWO_WORKERS)
endif

.PHONY: demo test test-all test-gpu test-gpu-core lint setup

demo: $(READY)
	$(BIN)/python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) examples/demo.py $(ARGS)

test: $(READY)
	$(ON_CPUS) $(BIN)/python -m pytest -q $(TWO_WORKERS) $(QUICK) $(ARGS)

test-all: $(READY)
	$(ON_CPUS) $(BIN)/python -m pytest -q $(TWO_WORKERS) -m "not exhaustive" $(ARGS)

test-gpu: test-gpu-core test-gpu-trainers

test-gpu-core: $(READY)
	$(ON_GPUS) $(BIN)/python -m pytest -q $(GPU_WORKERS) -m "not (slow or exhaustive or trainers)" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

# A change to the C++ sources rebuilds them.
$(READY): pyproject.toml constraints.txt setup.py $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	awk -F '[<>=!~]' -v pins=" $(PINS)" 'pins !~ "[^a-z-]" $$1 "[<>=!~]"' $(CONSTRAINTS) >$(VENV)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraints $(VENV)/constraints.txt \
		--reinstall-package shardloss -e ".[$(EXTRAS)]" $(PINS)
	touch $@

include tests/trainers.mk
