# Partitions that last as long as the real host limits. It needs root.
.PHONY: test-partitions
test-partitions: $(VENV)/.installed $(VENV)/.extra-test
	$(PYTEST) -m long_partitions tests/system/hosts
