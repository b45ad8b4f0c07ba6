# Ray, Paddle, JAX and the trainers are heavy, so `make test` does without them. They go into a
# second environment, which also sees the packages of the first.
# Their lowest versions: make test-interop PINS=--lowest INTEROP=.venv-lowest
INTEROP := $(VENV)/interop
# Ray contacts public addresses when left to itself, so it runs only on test hosts.
# Its many processes share the bytecode that the first of them writes.
ON_RAY := PYTHONDONTWRITEBYTECODE= PYTHONPATH=tests \
  $(INTEROP)/bin/python -m support.ray_cluster $(INTEROP)/bin/python

# The real pygloo has no wheel for a later Python.
PYTHON310 ?= python3.10
PYGLOO := $(VENV)/pygloo

.PHONY: test-interop test-pygloo bench-ray bench-pygloo

test-interop: $(VENV)/.installed $(INTEROP)/.ready
	$(ON_RAY) -m pytest --junitxml=$(BUILD)/reports/$@.xml -m interop

test-pygloo: $(VENV)/.installed $(VENV)/.extra-test $(PYGLOO)/.ready
	PYGLOO_PYTHON=$(PYGLOO)/bin/python $(PYTEST) -m real_pygloo tests/adapters/pygloo

bench-ray: $(VENV)/.installed $(INTEROP)/.ready
	$(ON_RAY) $(SUITE) ray
	$(ON_RAY) $(SUITE) ray-across-nodes

bench-pygloo: $(VENV)/.installed $(PYGLOO)/.ready
	PYGLOO_PYTHON=$(PYGLOO)/bin/python $(BIN)/python $(SUITE) pygloo

SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

$(INTEROP)/.ready: pyproject.toml $(VENV)/.extra-test
	$(BIN)/python -m venv --without-pip $(INTEROP)
	$(BIN)/python $(SITE) > "$$($(INTEROP)/bin/python $(SITE))/first.pth"
	$(BIN)/python .ci/requirements.py $(PINS) jax paddle ray test-trainers > $@.txt
	$(INTEROP)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r $@.txt
	touch $@

$(PYGLOO)/.ready:
	$(PYTHON310) -m venv $(PYGLOO)
	$(PYGLOO)/bin/python -m pip install --quiet --disable-pip-version-check pygloo==0.2.1 numpy
	touch $@
