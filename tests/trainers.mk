# The adapters' tests. The trainers' requirements conflict, so they take three more environments.
# Those need Python 3.11 or later, and the newest Megatron-Core needs 3.12.
PYTHON312 ?= python3.12

# What constraints.txt pins, which are the newest releases that have been tested.
PINNED := .venv-trainers
OLDEST := .venv-oldest
MEGATRON := .venv-megatron
# Apart, because accelerate imports DeepSpeed wherever it finds it.
DEEPSPEED := $(OLDEST)/deepspeed
OLD_TRL := $(PINNED)/old-trl
# Apart too, or `bench` and the trainers would pick them up.
PEERS := $(PINNED)/peers
# `make test-newest` makes these two anew. verl pins an older torch and transformers than the rest.
NEWEST := .venv-newest
NEWEST_VERL := .venv-newest-verl
# Each pins its own transformers, so `make test-frameworks` installs it in .venv-NAME.
FRAMEWORKS ?= axolotl ms-swift llamafactory
# ms-swift 4.6 calls torch.jit.script, which torch 2.16 lacks.
FOR_ms-swift := 'torch<2.15'

# Triton 3.6's interpreter needs NumPy before 2.4, and torch 2.11 a setuptools before 82.
OLDEST_PINS := torch==2.11.0 'numpy<2.4' 'setuptools<82'
# verl pins that torch and an older transformers. These are the packages that it imports.
FOR_VERL := megatron-core 'transformers<5.11' 'tensordict<=0.10.0' accelerate peft codetiming datasets omegaconf ray

# All environments share the C++ kernels that the first one built in the checkout.
SETUP := CXX=false UV_OVERRIDE=tests/overrides.txt $(MAKE) --no-print-directory setup
install = $(1)/bin/uv pip install --quiet --python $(1)/bin/python
pytest = $(1)/bin/python -m pytest -q -m "trainers and not slow"
WITHOUT_VERL := tests/integrations tests/tooling --ignore-glob "*_verl.py" --ignore-glob "*_deepspeed.py"

.PHONY: setup-trainers test-trainers test-gpu-trainers test-newest test-frameworks

setup-trainers: $(PINNED)/.trainers $(OLDEST)/.trainers $(MEGATRON)/.trainers

test-trainers: $(PINNED)/.trainers
	$(ON_CPUS) $(call pytest,$(PINNED)) $(TWO_WORKERS) tests/integrations tests/tooling $(ARGS)

# The older transformers cannot shard a model with FSDP as it loads.
test-gpu-trainers: setup-trainers
	$(ON_GPUS) $(call pytest,$(PINNED)) $(GPU_WORKERS) $(WITHOUT_VERL) $(ARGS)
	PYTHONPATH=$(abspath $(OLD_TRL)) $(ON_GPUS) $(call pytest,$(PINNED)) tests/integrations/test_trl.py \
		-k "stock_trainers and (SFT or Distillation)" $(ARGS)
	PYTHONPATH=$(abspath $(PEERS)) PTXRUN_SHARED_RACES=allow PTXRUN_GLOBAL_RACES=allow \
		$(ON_GPUS) $(call pytest,$(PINNED)) tests/integrations/test_migrating.py $(ARGS)
	$(ON_GPUS) $(call pytest,$(MEGATRON)) $(GPU_WORKERS) tests/integrations/test_megatron*.py $(ARGS)
	$(ON_GPUS) $(call pytest,$(OLDEST)) $(GPU_WORKERS) tests/integrations/test_verl.py \
		tests/integrations/test_transformers_fsdp.py -k "not as_it_loads" $(ARGS)
	PYTHONPATH=$(abspath $(DEEPSPEED)) $(ON_GPUS) $(call pytest,$(OLDEST)) tests/integrations/test_deepspeed.py $(ARGS)

# Every trainer's newest release, with no pins. A failing run does not hide the later ones.
test-newest: $(READY)
	rm -rf $(NEWEST) $(NEWEST_VERL)
	$(SETUP) VENV=$(NEWEST) PYTHON=$(PYTHON312) CONSTRAINTS=/dev/null EXTRAS=dev,trainers
	$(SETUP) VENV=$(NEWEST_VERL) "PINS=$(OLDEST_PINS) $(FOR_VERL)"
	$(call install,$(NEWEST_VERL)) --no-deps verl
	status=0; \
	$(ON_CPUS) $(call pytest,$(NEWEST)) $(TWO_WORKERS) $(WITHOUT_VERL) $(ARGS) || status=1; \
	$(ON_GPUS) $(call pytest,$(NEWEST)) $(GPU_WORKERS) $(WITHOUT_VERL) $(ARGS) || status=1; \
	$(ON_GPUS) $(call pytest,$(NEWEST_VERL)) $(GPU_WORKERS) tests/integrations/test_verl.py $(ARGS) || status=1; \
	exit $$status

# The newest release of each, beside its stock runs. Every job is a process, so this is slow.
test-frameworks: $(FRAMEWORKS:%=.venv-%/.framework)
	status=0; \
	for name in $(FRAMEWORKS); do \
		$(ON_GPUS) .venv-$$name/bin/python -m pytest -q tests/integrations/test_frameworks.py $(ARGS) || status=1; \
	done; \
	exit $$status

.venv-%/.framework: $(READY) tests/trainers.mk
	rm -rf $(@D)
	$(SETUP) VENV=$(@D) PYTHON=$(PYTHON312) CONSTRAINTS=/dev/null EXTRAS=transformers "PINS=pytest $* $(FOR_$*)"
	touch $@

$(PINNED)/.trainers: $(READY) tests/trainers.mk tests/overrides.txt
	$(SETUP) VENV=$(PINNED) EXTRAS=dev,trainers
	$(call install,$(PINNED)) --target $(OLD_TRL) --no-deps trl==1.20.0
	$(call install,$(PINNED)) --target $(PEERS) --no-deps liger-kernel==0.8.7 cut-cross-entropy==25.1.1
	touch $@

$(OLDEST)/.trainers: $(READY) tests/trainers.mk
	$(SETUP) VENV=$(OLDEST) "PINS=$(OLDEST_PINS) $(FOR_VERL)"
	$(call install,$(OLDEST)) --no-deps verl==0.9.1
	$(call install,$(OLDEST)) --target $(DEEPSPEED) einops hjson msgpack py-cpuinfo pydantic
	DS_ACCELERATOR=cpu $(call install,$(OLDEST)) --target $(DEEPSPEED) --no-deps --no-build-isolation deepspeed==0.20.3
	touch $@

$(MEGATRON)/.trainers: $(READY) tests/trainers.mk
	$(SETUP) VENV=$(MEGATRON) PYTHON=$(PYTHON312) PINS=megatron-core==0.21.0
	touch $@
