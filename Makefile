# Each target sets up what it needs in $(VENV), once. Only Python 3.11+ and a C++20 compiler are
# taken from the system. The package is installed as a user would install it, and again whenever
# a source file changes; $(BUILD) keeps the compiled core between installs.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
TESTS ?=
# Another needs an environment of its own: make test TORCH=2.9.0 VENV=.venv-2.9 TESTS=tests/adapters/torch
TORCH ?= 2.13.0

$(if $(word 2,$(CURDIR)),$(error make cannot work in a folder whose path has a space: $(CURDIR)))

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Reports go to one folder, where the checks in .ci read them.
PYTEST = HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --junitxml=$(BUILD)/reports/$@.xml

SOURCES := $(shell find src native -name __pycache__ -prune -o ! -name '*.so' -print)
CPP_FILES = $(shell find native tests benchmarks -name '*.[ch]pp' 2>/dev/null)
CORES := $(shell env -u OMP_NUM_THREADS nproc)
TIDY_FLAGS = -std=c++20 -Inative $(shell $(BIN)/python -c 'import nanobind, numpy, sysconfig; \
  print("", nanobind.include_dir(), numpy.get_include(), sysconfig.get_path("include"), sep=" -isystem ")')

.PHONY: demo test test-slow test-all lint lint-quick lint-tidy format clean
# Tests have deadlines, so no two suites may run at once.
.NOTPARALLEL:

demo: $(VENV)/.installed
	$(BIN)/tensorwire run -n 2 examples/demo.py

# Without TESTS, the quick tests. With TESTS=PATHS, those and their slow tests too.
test: $(VENV)/.installed $(VENV)/.extra-test $(VENV)/.model
	$(PYTEST) $(TESTS)

test-slow: $(VENV)/.installed $(VENV)/.extra-test $(VENV)/.model
	$(PYTEST) -m slow

test-all: test test-slow test-wheel test-cupy test-native test-sanitized test-interop

# Suites with a set-up of their own.
include $(wildcard benchmarks/rules.mk docs/rules.mk release/rules.mk tests/*/rules.mk tests/*/*/rules.mk)

lint: lint-quick lint-tidy

lint-quick: $(VENV)/.installed $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MYPYPATH=src $(BIN)/mypy tests/system/typing_as_a_user.py
	$(BIN)/python .ci/check_stub.py
	@# import-linter sees only .py files, so it reads a copy in which one stands for the native module.
	rm -rf $(BUILD)/imports && mkdir -p $(BUILD) && cp -r src $(BUILD)/imports
	touch $(BUILD)/imports/tensorwire/_core.py
	PYTHONPATH=$(BUILD)/imports $(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/check_includes.py native
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

lint-tidy: $(VENV)/.tools $(VENV)/.extra-lint
	find native -name '*.cpp' | xargs -P $(CORES) -I FILE $(BIN)/clang-tidy --quiet FILE -- $(TIDY_FLAGS)

format: $(VENV)/.extra-lint
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

clean:
	rm -rf $(VENV) $(BUILD)

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/.tools: pyproject.toml $(VENV)/.made
	$(BIN)/python .ci/requirements.py > $@.txt
	$(PIP) cmake ninja -r $@.txt
	touch $@

$(VENV)/.installed: $(VENV)/.tools CMakeLists.txt $(SOURCES)
	@echo "Building tensorwire. The first time takes a minute or two."
	CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) $(PIP) --no-build-isolation \
	  --config-settings=build-dir=$(BUILD)/wheel .
	touch $@

# First and by itself, so that no other package chooses the version.
$(VENV)/.torch: $(VENV)/.made
	$(PIP) torch==$(TORCH)
	touch $@

$(VENV)/.extra-%: pyproject.toml $(VENV)/.torch
	$(BIN)/python .ci/requirements.py $* > $@.txt
	$(PIP) -r $@.txt
	touch $@

$(VENV)/.model: | $(VENV)/.extra-test
	$(BIN)/hf download --quiet distilbert/distilgpt2 model.safetensors config.json \
	  generation_config.json tokenizer.json tokenizer_config.json vocab.json merges.txt
	touch $@
