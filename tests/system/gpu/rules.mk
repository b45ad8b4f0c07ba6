.PHONY: test-gpu test-gpu-with test-cupy

# A machine with a GPU usually has its own torch and CuPy, and may have no network. If $(PYTHON)
# has all that it takes to build and test, it is used as it is and nothing is fetched.
GPU_NEEDS := cloudpickle ml_dtypes nanobind numpy pip psutil pytest scikit_build_core torch typer
GPU_LACKS := import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))
GPU_SITE := $(abspath $(BUILD))/gpu/site

test-gpu:
	@export PATH="$${PATH#$(BIN):}"; \
	lacks=$$($(PYTHON) -c '$(GPU_LACKS)' $(GPU_NEEDS)) || exit; \
	if [ -z "$$lacks" ]; then \
	  python=$$(command -v $(PYTHON)) && rm -rf $(GPU_SITE) && \
	  CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) $$python -m pip install --quiet --no-index --no-deps \
	    --disable-pip-version-check --no-build-isolation --target $(GPU_SITE) \
	    --config-settings=build-dir=$(BUILD)/gpu/wheel . && \
	  PYTHONPATH=$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH} $(MAKE) test-gpu-with GPU_PYTHON=$$python; \
	else \
	  echo "$(PYTHON) lacks: $$lacks. Using $(VENV) instead, whose set-up needs a network."; \
	  $(MAKE) $(VENV)/.installed $(VENV)/.extra-test && \
	  $(MAKE) test-gpu-with GPU_PYTHON=$(BIN)/python; \
	fi

# The benchmark runs even if a test fails, since time on a GPU is scarce. The tests end by
# themselves (tests/system/gpu/deadline.py); their `timeout` is for a driver that hangs pytest too.
test-gpu-with:
	timeout --kill-after=5 280 $(GPU_PYTHON) -m pytest --junitxml=$(BUILD)/reports/test-gpu.xml \
	  -m gpu tests/system/gpu; \
	  tests=$$?; \
	  timeout --kill-after=5 150 $(GPU_PYTHON) $(SUITE) 'gpu-*' --skip-missing && \
	  exit $$tests

# Compares the stand-in for CuPy with the real packages, which need no GPU for that.
CUPY_VERSIONS := 13.2.0 14.2.0

test-cupy: $(VENV)/.installed $(VENV)/.extra-test $(CUPY_VERSIONS:%=$(BUILD)/cupy/%/.installed)
	CUPY_FOLDERS=$(BUILD)/cupy $(PYTEST) -m cupy tests/adapters/nccl

$(BUILD)/cupy/%/.installed: | $(VENV)/.made
	$(PIP) --no-compile --no-deps --upgrade --target $(@D) cupy-cuda12x==$* cuda-pathfinder fastrlock
	touch $@
