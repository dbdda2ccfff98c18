# Each target makes the virtual environment that it needs. `make test TORCH=torch==2.11.0` chooses another torch.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

# Their requirements conflict, so each gets an environment of its own. `make test-frameworks FRAMEWORKS=swift` runs one.
FRAMEWORKS ?= lightning sentence_transformers llamafactory swift diffusers axolotl
NEEDS_lightning := lightning==2.6.6 omegaconf transformers
NEEDS_sentence_transformers := "sentence-transformers[train]==6.3.0" peft
NEEDS_llamafactory := llamafactory==0.9.5
NEEDS_diffusers := diffusers==0.44.0 transformers accelerate
NEEDS_axolotl := axolotl==0.19.0
NEEDS_swift := ms-swift==4.6.0
# The oldest transformers that pyproject.toml allows, and the tests that run on it.
NEEDS_oldest := transformers==$(shell sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' pyproject.toml) accelerate peft trl
OLDEST_FILES := $(addprefix tests/ecosystem/test_,long_sequences.py peft.py trainer.py trl.py) \
	$(addprefix tests/long/test_,memory_savers.py sequence_parallel.py sliced_batches.py)
OLDEST_TESTS := (ulysses_with_packed and 3-2) or our_key_with_trainer or resume_and_best_model[3] or test_sft[True-lora] \
	or lora_with_modules or masks_are_kept[packed] or loss_count[num_items or a_teacher_attends

.PHONY: demo test test-all test-frameworks test-oldest lint bench gpu-check

demo: $(VENV)/.has-hf
	$(BIN)/truezero run --fast --audit --nproc-per-node 2 examples/finetune.py $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-all: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "" $(ARGS)

test-frameworks: $(FRAMEWORKS:%=.venv-%/.has-framework)
	status=0; for name in $(FRAMEWORKS); do \
		.venv-$$name/bin/pytest tests/frameworks/test_$$name.py $(ARGS) || status=1; \
	done; exit $$status

test-oldest: .venv-oldest/.has-framework
	.venv-oldest/bin/pytest -m "" $(OLDEST_FILES) -k "$(OLDEST_TESTS)" $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# DeepSpeed gets an environment of its own, so that the tests never see it.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.has-bench
	.venv-bench/bin/pip install --quiet $(TORCH) deepspeed ninja
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" python benchmarks/compare.py $(ARGS)

# Uses the machine's own Python and torch, so that it needs no network.
gpu-check:
	PYTHONPATH="src:$$PYTHONPATH" $(PYTHON) benchmarks/gpu_check.py $(ARGS)

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@

# The tests train on text. PyPI's torchvision and torchaudio fail to import beside a CPU build of torch.
.venv-%/.has-framework: pyproject.toml Makefile
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(TORCH) $(NEEDS_$*) pytest --editable .
	$(@D)/bin/pip uninstall --quiet --yes torchvision torchaudio
	touch $@
