# Each target makes the virtual environment that it needs. `make test TORCH=torch==2.11.0` chooses another torch.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench gpu-check

demo: $(VENV)/.has-hf
	$(BIN)/truezero run --audit --nproc-per-node 2 examples/finetune.py $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-all: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "" $(ARGS)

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
