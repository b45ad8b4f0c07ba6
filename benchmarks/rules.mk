# `make bench BENCH="small bulk --rounds 3"` passes its words on. See `BENCH=--help`.
BENCH ?= default hosts --skip-missing --plot docs/speed.png
SUITE = -m benchmarks.suite --folder $(BUILD)/bench

.PHONY: bench
bench: $(VENV)/.installed $(VENV)/.extra-bench
	$(BIN)/python $(SUITE) $(BENCH)
