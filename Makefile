# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TORCH_OPTIONS ?=
OLDEST ?= .venv-oldest
CUDA ?= .venv-cuda
CUDA_BUILDS ?= torch==2.14.1 torchvision==0.29.1
BUILD ?= .venv-build
OTHER := .venv-$(subst ==,-,$(TORCH))
BIN := $(VENV)/bin
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo test test-slow test-cuda test-gpu test-oldest test-torch lint bench soak extras wheel

demo: $(VENV)/.installed
	@echo "An audit of a job with two bugs. faultlab is to find them, and exit with 1."; echo
	cd docs/examples && $(abspath $(BIN))/faultlab audit -- torchrun --nproc-per-node 2 train.py; test $$? -eq 1

test: $(VENV)/.dev
	$(BIN)/pytest -n 2

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# The hooks into torch and the simulated GPUs, on a second release: the builds that users install. It needs no
# GPU. Of the slow tests, it runs those that depend most on the release, or that the CPU build cannot run.
test-cuda: $(CUDA)/.installed
	$(CUDA)/bin/python -c 'import torch; assert torch.version.cuda, f"torch {torch.__version__} is no CUDA build"'
	PYTHONDONTWRITEBYTECODE= $(CUDA)/bin/pytest -n 2 --dist worksteal -m 'not gpu' \
		-k 'not slow or test_calls or test_missing_targets or real_class or reconfigure' \
		tests/gpus tests/c10d tests/rank tests/recovery tests/nccl/test_failures.py tests/nccl/test_nccl2.py \
		tests/test_shipped_scenarios.py

# All tests on another release, as in `make test-torch TORCH=torch==2.9.1`. It gets an environment of its own.
# Tests that need one of the extras are skipped.
test-torch:
	$(MAKE) VENV='$(OTHER)' '$(OTHER)/.dev'
	CI= PYTHONDONTWRITEBYTECODE= '$(OTHER)/bin/pytest' -n 2 --dist worksteal -m 'not gpu' $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -rs -m gpu tests/nccl $(ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 tests/plugin tests/cli tests/scenario tests/rank/test_values.py \
		tests/report/test_files.py tests/search/test_strategies.py tests/test_surface.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m compileall -q faultlab benchmarks
	$(BIN)/python -m benchmarks $(ONLY)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak

extras: $(VENV)/.dev
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[lightning,accelerate,torchft,trainer,deepspeed,submitit]'

# The files of a release, in dist/. The wheel is built from the sdist, and must hold the clock's library.
wheel: $(BUILD)/.installed
	rm -f dist/faultlab-*
	$(BUILD)/bin/python -m build --outdir dist
	$(BUILD)/bin/python -m zipfile --list dist/faultlab-*.whl | grep -q 'libfaultlab-clock-.*\.so' \
		|| { rm dist/faultlab-*.whl; echo "A release needs the clock's library: install a C compiler." >&2; exit 1; }

$(BUILD)/.installed:
	test -x $(BUILD)/bin/pip || $(PYTHON) -m venv $(BUILD)
	$(BUILD)/bin/pip install --quiet build
	touch $@

# torch goes first and by its exact version, so that no other package chooses one.
$(VENV)/.installed: pyproject.toml faultlab.pth $(wildcard faultlab/harness/clock/native/*.[ch])
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH_OPTIONS) '$(TORCH)'
	$(BIN)/pip install --quiet -e .
	$(BIN)/python -m compileall -q faultlab
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

# Few of these packages' modules are ever imported, so Python compiles them on first use.
$(CUDA)/.installed: pyproject.toml faultlab.pth $(wildcard faultlab/harness/clock/native/*.[ch])
	test -x $(CUDA)/bin/pip || $(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/pip install --quiet --no-compile $(CUDA_BUILDS) -e '.[lightning,trainer]' expecttest pytest-cov
	touch $@

# Each dependency at its lower bound, but for torch, which is large and so is borrowed from $(VENV).
$(OLDEST)/.installed: $(VENV)/.dev
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -n '/^dependencies/,/^]/s/^ *"\([^>]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml \
		| grep -v '^torch==' > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet -r $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --no-deps -e .
	$(BIN)/python $(SITE_PACKAGES) > "$$($(OLDEST)/bin/python $(SITE_PACKAGES))/borrowed.pth"
	touch $@
