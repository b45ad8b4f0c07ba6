.PHONY: test-wheel test-packaging build-wheel-tests build-lowest

# The tests build what they need through make, so that they can skip where there is no conda.
WHEEL_TESTS = CONDA=$(CONDA) BUILD=$(abspath $(BUILD)) $(PYTEST) tests/system/packaging tests/manual/test_readme.py

# This machine's wheels for the oldest and newest Pythons, and the lowest versions that we allow.
test-wheel: $(VENV)/.installed $(VENV)/.extra-test
	$(WHEEL_TESTS) -m wheel

# The other seven wheels, and compiling from an sdist, a git URL and a clone.
test-packaging: test-wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) $(WHEEL_TESTS) -m packaging

# All that test-wheel compiles, for those who would do it ahead.
build-wheel-tests: build-lowest
	$(MAKE) wheels PYTHONS="3.11 3.14 3.14t" ARCHS=$(HOST_ARCH) DIST=$(BUILD)/wheels

# Unoptimised, since it is to show only that these tools can build us.
LOWEST := $(abspath $(BUILD))/lowest
LOWEST_CMAKE := $(shell grep -Po 'minimum_required.VERSION \K\d+\.\d+' CMakeLists.txt)
build-lowest: $(LOWEST)/.built

$(LOWEST)/.built: $(SOURCES) CMakeLists.txt pyproject.toml $(FORGE)/python/$(HOST_ARCH)/3.11/.made
	rm -rf $(LOWEST)
	$(FORGE)/python/$(HOST_ARCH)/3.11/bin/python -m venv $(LOWEST)
	$(LOWEST)/bin/python .ci/requirements.py --lowest > $@.txt
	$(LOWEST)/bin/pip install --quiet --no-compile -r $@.txt 'cmake==$(LOWEST_CMAKE).*' ninja
	PATH=$(LOWEST)/bin:$$PATH CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) \
	  CMAKE_ARGS="-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DTENSORWIRE_LTO=OFF" \
	  pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(LOWEST) .
	touch $@

$(FORGE)/openssl/%/.made:
	rm -rf $(@D)
	$(CREATE) openssl=$*
	touch $@
