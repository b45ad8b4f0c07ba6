.PHONY: test-wheel test-packaging

# The wheel reuses the compiled core, so this takes little time.
test-wheel: $(VENV)/.installed $(VENV)/.extra-test
	SKBUILD_BUILD_DIR=$(BUILD)/wheel $(PYTEST) -m wheel tests/system/packaging

# The sdist, a git URL, the other Python versions and aarch64: three more compiles.
test-packaging: test-wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(CORES) $(PYTEST) -m packaging tests/system/packaging
