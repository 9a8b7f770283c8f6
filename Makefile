PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Two processes of one thread each. The tests of threading set their own number.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# Ray runs in a network namespace with no route out, so the checkpoint is downloaded first.
ISOLATED := $(BIN)/python -c 'import llmlab; from tests.support import SMOLLM; llmlab.load(SMOLLM, placement="disk")' \
	&& OMP_NUM_THREADS=1 $(BIN)/python -m tests.remote.isolated $(BIN)/python
# Rented GPU containers often have no other user, and Jupyter will not start as root unasked.
AS_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)

# The CuPy extra that matches the NVIDIA driver, if there is one. PyPI's torch needs a driver for
# CUDA 13. Under an older one llmlab warns and uses the CPU; docs/gpu.md says how to mend that.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Za-z ]*Version: *\([0-9]*\).*/\1/p')
CUPY := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),cuda,$(if $(filter 10 11,$(DRIVER)),,cuda13)))
# On Linux, the tests compile and run the GPU kernels even without a GPU.
COMMA := ,
PROOFS := $(if $(filter Linux,$(shell uname -s)),$(COMMA)$(or $(CUPY),cuda)$(COMMA)triton$(COMMA)liger)
GPU_PYTHON ?= $(if $(wildcard .venv/.installed-dev),$(BIN)/python,$(PYTHON))

.PHONY: lab test test-full test-ray quick bench bench-nodes bench-widgets screenshot api test-gpu gpu-report lint format

lab: .venv/.installed
	$(BIN)/jupyter lab notebooks/01-find-the-nan.ipynb $(AS_ROOT) $(LAB_FLAGS)

test: lint
	$(PYTEST) -m "not full"

# The heavy tests that `make test` leaves out. The first run compiles llama.cpp, for some minutes.
test-full: .venv/.installed-llamacpp
	$(PYTEST) -m "full and not ray"
	$(MAKE) test-ray

test-ray: .venv/.installed-dev
	$(ISOLATED) -m pytest -m ray tests/remote

quick: lint
	$(PYTEST) -m "not slow and not full"

# llama-cpp-python compiles for this machine, which takes some minutes the first time.
bench: | $(BIN)/pip
	$(INSTALL) ".[bench]"
	$(BIN)/python benchmarks/cpu/speed.py
	$(BIN)/python benchmarks/cpu/mixtures.py
	$(BIN)/python benchmarks/cpu/quantised.py
	$(BIN)/python benchmarks/shrink.py

bench-nodes: .venv/.installed-dev
	$(ISOLATED) -m benchmarks.nodes

# These two need Chromium on the PATH.
bench-widgets: .venv/.installed-dev
	$(BIN)/python -m benchmarks.widgets

screenshot: .venv/.installed-dev
	$(BIN)/python -m docs.screenshot

api: .venv/.installed-dev
	$(BIN)/python -m docs.api

# These two install nothing, and need neither the network nor Jupyter.
test-gpu:
	@$(GPU_PYTHON) -c 'import sys; from llmlab import gpus; gpus.usable() or sys.exit("No GPU can be used here. `python -m llmlab doctor` says why.")'
	$(GPU_PYTHON) -m pytest -m gpu tests/gpu tests/kernels/test_modes.py $(GPU_FLAGS)

# GPU_FLAGS="--device cpu" rehearses it, and "--help" lists the options.
gpu-report:
	$(GPU_PYTHON) -m benchmarks.gpu.report $(GPU_FLAGS)

lint: .venv/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	npm run --silent lint

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund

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

# Only llama.cpp's own library is built, without its image models and its programs' helpers.
.venv/.installed-llamacpp: .venv/.installed-dev
	CMAKE_ARGS="-DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama-only.cmake' $$CMAKE_ARGS" \
		$(INSTALL) ".[llamacpp]"
	touch $@
