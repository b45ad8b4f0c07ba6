# The conformance suite on a module that was built with AddressSanitizer and UBSan.
.PHONY: test-sanitized build-sanitized

SANITIZED := $(abspath $(BUILD))/test-sanitized
SANITIZED_TESTS ?= tests/core/conformance

# Unoptimised, since compiling takes longer than the tests do. The check of virtual calls is left out
# because it needs a pipe, and some tests leave no descriptor for one.
build-sanitized: $(VENV)/.tools
	cmake -S . -B $(SANITIZED) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all" \
	  -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)
	ninja -C $(SANITIZED) -j $(CORES) --quiet

# Python is not built with the sanitizer, whose runtime must come first and needs libstdc++ to see
# exceptions. Python never frees all that it has, so leaks are left to tests/system/chaos. UBSan can only
# print, so it aborts, and AddressSanitizer writes that down. See plugin.py for the rest.
test-sanitized: build-sanitized $(VENV)/.installed $(VENV)/.extra-test
	rm -rf $(SANITIZED)/site $(SANITIZED)/findings
	mkdir $(SANITIZED)/site $(SANITIZED)/findings
	cp -r src/tensorwire $(SANITIZED)/site
	cp $(SANITIZED)/_core.*.so $(SANITIZED)/site/tensorwire
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_abort=1:log_path=$(SANITIZED)/findings/process \
	UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 \
	PYTHONMALLOC=malloc PYTHONPATH=$(SANITIZED)/site \
	$(PYTEST) -p system.sanitized.plugin --findings=$(SANITIZED)/findings \
	  -m sanitized tests/system/sanitized $(SANITIZED_TESTS)
