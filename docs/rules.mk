# The site needs neither torch nor the compiled core, so its extra has a rule without them.
$(VENV)/.extra-docs: pyproject.toml $(VENV)/.made
	$(BIN)/python .ci/requirements.py docs > $@.txt
	$(PIP) -r $@.txt
	touch $@

.PHONY: docs
docs: $(VENV)/.extra-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --site-dir $(abspath $(BUILD))/site
	@echo "Open $(abspath $(BUILD))/site/index.html"
