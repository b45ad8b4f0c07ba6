# The native tests under the sanitizers. They need doctest (Debian: doctest-dev).
# `make test-native EFFORT=10` tries ten times as many seeds, and `SEED=n` only one.
.PHONY: test-native test-native-address test-native-thread
test-native: test-native-address test-native-thread

test-native-address: SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all
# ThreadSanitizer ignores fences. Ours order only atomics and the kernel's copies.
test-native-thread: SANITIZERS = -fsanitize=thread -Wno-tsan
# The fuzzers have one thread.
test-native-thread: NATIVE_FILTER = --source-file-exclude='*/fuzz_*.cpp'

test-native-address test-native-thread: $(VENV)/.tools
	cmake -S . -B $(BUILD)/$@ -G Ninja --log-level=WARNING \
	  -DTENSORWIRE_MODULE=OFF -DTENSORWIRE_TESTS=ON -DCMAKE_CXX_FLAGS="-O1 -g1 $(SANITIZERS)" \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)
	ninja -C $(BUILD)/$@ -j $(CORES) --quiet
	TSAN_OPTIONS=halt_on_error=1 $(BUILD)/$@/tests/native/native_tests $(NATIVE_FILTER)
