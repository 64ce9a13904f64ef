# Every target sets up what it needs in a virtual environment, with or without a GPU.

PYTHON ?= python3
VENV ?= .venv
# The CuPy build for the installed driver and GPUs; with neither, either will do. CUDA 13 needs a
# driver of its own, and cannot compile for a compute capability below 7.5.
OLD_DRIVER := nvidia-smi | grep -q 'CUDA Version: 12'
OLD_GPU := nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -Eq '^([1-6]\.|7\.[0-4])'
CUDA ?= $(shell { $(OLD_DRIVER) || $(OLD_GPU); } 2>/dev/null && echo cuda12x || echo cuda13x)
# A GPU also needs NVIDIA's libraries, which the simulated device does without.
TOOLKIT := $(if $(shell command -v nvidia-smi),'cupy-$(CUDA)[ctk]')
# RMM has a package for each CUDA, so the `dev` extra cannot name it.
RMM := $(CUDA:cuda%x=rmm-cu%)
# Workers on one GPU would take each other's memory.
WORKERS := $(if $(shell command -v nvidia-smi),,--numprocesses auto --maxprocesses 8 --dist worksteal)

BIN := $(VENV)/bin
C_SOURCES := $(wildcard csrc/*.c csrc/*/*.[ch])
C_FILES := $(C_SOURCES) $(wildcard tests/*/*.c tests/*/*/*.cpp benchmarks/*.c benchmarks/*/*.c)

.PHONY: demo test test-slow lint bench sanitize matrix wheels install-check readme-check gpu-check clean

demo: $(VENV)/.built
	$(BIN)/python -m allocator demo

test: $(VENV)/.built $(VENV)/.tools
	$(BIN)/python -m pytest $(WORKERS) -m "not slow" $(PYTEST_FLAGS)

test-slow: $(VENV)/.built $(VENV)/.tools
	$(BIN)/python -m pytest $(WORKERS) -m slow $(PYTEST_FLAGS)

lint: $(VENV)/.built $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	.ci/c-layers $(BIN)/python
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

bench: $(VENV)/.built
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.whole_programs
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.busy
	$(BIN)/python -m benchmarks.fitting
	$(BIN)/python -m benchmarks.trade_off
	$(BIN)/python -m benchmarks.pinned
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.debug_cost
	$(BIN)/python -m benchmarks.third_party
	$(BIN)/python -m benchmarks.memory $(if $(TRACES),--traces $(TRACES))
	$(if $(TORCH_PYTHON),$(TORCH_PYTHON) -m benchmarks.torch_speed)

sanitize: $(VENV)/.built $(VENV)/.tools
	.ci/sanitize $(VENV)

matrix:
	.ci/matrix

wheels: $(VENV)/.packaging
	.ci/wheels $(VENV) dist $(PYTHONS)

install-check: $(VENV)/.packaging
	.ci/install-check $(VENV) $(CUDA) $(FROM)

readme-check:
	.ci/readme-check $(PYTHON)

gpu-check:
	.ci/gpu-check $(PYTHON) $(STEPS)

clean:
	rm -rf $(VENV) build dist *.egg-info allocator/*.so allocator/sim/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(CUDA)]' $(TOOLKIT)
	touch $@

$(VENV)/.tools: pyproject.toml | $(VENV)/.built
	$(BIN)/python -m pip install --quiet --editable '.[$(CUDA),dev]' $(RMM)
	touch $@

$(VENV)/.packaging: Makefile | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'auditwheel>=6' 'build>=1.4' patchelf ziglang
	touch $@
