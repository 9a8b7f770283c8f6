PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Two processes of one thread each. The tests of threading set their own number.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# Rented GPU containers often have no other user, and Jupyter will not start as root unasked.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)

# The CuPy extra that matches the NVIDIA driver, if there is one.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Za-z ]*Version: *\([0-9]*\).*/\1/p')
CUPY := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),cuda,$(if $(filter 10 11,$(DRIVER)),,cuda13)))
# On Linux, the tests compile and run the GPU kernels even without a GPU.
COMMA := ,
PROOFS := $(if $(filter Linux,$(shell uname -s)),$(COMMA)$(or $(CUPY),cuda)$(COMMA)triton$(COMMA)liger)
GPU_PYTHON ?= $(if $(wildcard .venv/.installed-dev),$(BIN)/python,$(PYTHON))

.PHONY: lab test quick bench bench-widgets screenshot api test-gpu lint format

lab: .venv/.installed
	$(BIN)/jupyter lab notebooks/01-find-the-nan.ipynb $(AS_ROOT) $(LAB_FLAGS)

test: lint
	$(PYTEST)

quick: lint
	$(PYTEST) -m "not slow"

# llama-cpp-python compiles for this machine, which takes some minutes the first time.
bench: | $(BIN)/pip
	$(INSTALL) ".[bench]"
	$(BIN)/python benchmarks/cpu/speed.py

# These two need Chromium on the PATH.
bench-widgets: .venv/.installed-dev
	$(BIN)/python -m benchmarks.widgets

screenshot: .venv/.installed-dev
	$(BIN)/python -m docs.screenshot

api: .venv/.installed-dev
	$(BIN)/python -m docs.api

# Installs nothing, and needs neither the network nor Jupyter.
test-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or torch.backends.mps.is_available() or sys.exit("PyTorch finds no GPU here.")'
	$(GPU_PYTHON) -m pytest -m gpu tests/kernels/test_gpu.py tests/placement/test_gpu.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("llmlab needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".$(if $(CUPY),[$(CUPY)])"
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev$(PROOFS)]"
	touch .venv/.installed $@
