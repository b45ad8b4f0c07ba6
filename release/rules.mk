# `make wheels PYTHONS=3.12 ARCHS=x86_64` builds only that one. See docs/maintainers/releasing.md.
PYTHONS ?= 3.11 3.12 3.13 3.14 3.14t
ARCHS ?= x86_64 aarch64
DIST ?= dist
# conda and mamba take the same words.
CONDA ?= micromamba

FORGE := $(abspath $(BUILD))/conda
HOST_ARCH := $(shell uname -m)
SUBDIR_x86_64 := linux-64
SUBDIR_aarch64 := linux-aarch64
CREATE = $(CONDA) create --quiet --yes --override-channels --channel conda-forge --prefix $(@D)
# The stem of a rule below is ARCH/PYTHON.
PYTHON_PACKAGE = $(if $(filter %t,$(*F)),python-freethreading=$(*F:t=),python=$(*F))

.PHONY: wheels
wheels: $(foreach arch,$(ARCHS),$(PYTHONS:%=$(BUILD)/wheels/$(arch)/%/.built))
	mkdir -p $(DIST)
	cp $(^:.built=*.whl) $(DIST)

.SECONDEXPANSION:
.PRECIOUS: $(FORGE)/python/%/.made $(FORGE)/gcc/%/.made

$(BUILD)/wheels/%/.built: $(SOURCES) CMakeLists.txt pyproject.toml README.md \
  release/build_wheel.py release/exports.map \
  $(VENV)/release/.ready $(FORGE)/gcc/$$(*D)/.made $(FORGE)/python/%/.made \
  $(FORGE)/python/$(HOST_ARCH)/$$(*F)/.made
	rm -rf $(@D)
	PATH=$(abspath $(VENV))/release/bin:$$PATH CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) \
	  python release/build_wheel.py --arch $(*D) --output $(@D) --compilers $(FORGE)/gcc/$(*D) \
	  --host $(FORGE)/python/$(HOST_ARCH)/$(*F) --target $(FORGE)/python/$*
	touch $@

$(FORGE)/python/%/.made:
	rm -rf $(@D)
	$(CREATE) --platform $(SUBDIR_$(*D)) $(PYTHON_PACKAGE) pip
	touch $@

$(FORGE)/gcc/%/.made:
	rm -rf $(@D)
	$(CREATE) gxx_$(SUBDIR_$*)=14 sysroot_$(SUBDIR_$*)=2.28 ccache
	touch $@

$(VENV)/release/.ready: pyproject.toml $(VENV)/.made
	$(BIN)/python -m venv $(@D)
	$(BIN)/python .ci/requirements.py release > $@.txt
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r $@.txt
	touch $@
