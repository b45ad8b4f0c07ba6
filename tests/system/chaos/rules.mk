# The chaos test at length. It needs root. `make soak SEED=7 FAULTS=500 MESSAGES=5000000`
.PHONY: soak
soak: $(VENV)/.installed $(VENV)/.extra-test
	$(PYTEST) --capture=no -m soak tests/system/chaos
