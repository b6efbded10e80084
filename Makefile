# Every target sets up .venv first. To use an environment of your own instead: make test PYTHON=python
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/.ready)
RANKS ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),gpu,1)

.PHONY: setup train test test-core test-slow test-gpu gpu-report lint self-check docs bench bench-learning

setup: $(SETUP)

.venv/.ready: pyproject.toml scripts/install.py
	python3 -m venv .venv
	.venv/bin/python scripts/install.py
	touch $@

train: setup
	$(PYTHON) -m picoverl.cli.torchrun --nproc_per_node=$(RANKS) train_ppo.py $(ARGS)

test: lint
	$(PYTHON) -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-core: setup
	$(PYTHON) -m pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/extensions $(ARGS)

# The areas of the slow tests. Tests of real models share no fixture, so any worker may take any.
REAL_MODELS := --dist load --maxschedchunk 1 -rP
slow-demo := $(REAL_MODELS) tests/learning/test_the_demo.py
slow-variants := $(REAL_MODELS) tests/learning/test_the_demos_variants.py
slow-critic := $(REAL_MODELS) tests/learning/test_the_critic.py
slow-examples := $(REAL_MODELS) tests/learning/test_the_examples.py
slow-turns := $(REAL_MODELS) tests/learning/test_the_turns.py
# This is one long run. A worker would have a single thread.
slow-distill := -n 0 -rP tests/learning/test_the_student.py
files = $(wildcard $(2:%=$(1)/test_%.py))
slow-families := --dist load $(call files,tests,every_family)
slow-fusing := --dist load $(call files,tests,fusing)
slow-installs := $(call files,tests,install)
slow-newest := $(call files,tests,newest)
slow-ranks := $(call files,tests,ranks layouts launching machines vllm gpu_paths doctor)
slow-recovery := $(call files,tests,kills checkpoints failures run_folders unscored)
slow-lora := $(call files,tests/extensions,lora* precision gap)
slow-async := $(call files,tests/extensions,async* servers filtering scalerl reuse)
slow-models := $(call files,tests/extensions,model_parallel mtp* rout*)
slow-media := --dist load $(call files,tests/extensions,media)
NAMED_AREAS := ranks recovery lora async models media families fusing installs newest
NAMED_AREAS += demo variants critic examples turns distill
# These two take every file that no other area names.
NAMED_FILES := $(foreach area,$(NAMED_AREAS),$(slow-$(area)))
slow-core := $(filter-out $(NAMED_FILES),$(call files,tests,*))
slow-extensions := $(filter-out $(NAMED_FILES),$(call files,tests/extensions,*))
AREAS := core extensions $(NAMED_AREAS)

test-slow: setup
	$(PYTHON) -m pytest -m slow -n 2 --dist loadfile $(ARGS)

$(addprefix test-slow-,$(AREAS)): test-slow-%: setup
	$(PYTHON) -m pytest -m slow -n 2 --dist loadfile $(slow-$*) $(ARGS)

test-gpu: setup
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no GPU.')"
	$(PYTHON) -m pytest -m device $(ARGS)

gpu-report: setup
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

self-check: setup
	$(PYTHON) algos.py

docs: setup
	$(PYTHON) -m scripts.settings_reference > docs/settings.md

# TRL gets an environment of its own, with vLLM where there is a GPU.
.venv-trl/.ready:
	python3 -m venv .venv-trl
	.venv-trl/bin/pip install pillow $(if $(filter gpu,$(RANKS)),'trl[vllm]==1.20.*','trl==1.20.*' torch==2.13.0)
	touch $@

bench: setup .venv-trl/.ready
	$(PYTHON) -m benchmarks.speed $(ARGS)

bench-learning: setup .venv-trl/.ready
	$(PYTHON) -m benchmarks.learning $(ARGS)
