PYTHON ?= python3
# The number of test processes. JOBS=0 runs the tests serially.
JOBS ?= auto
# How long `make fuzz` runs.
MINUTES ?= 10
# PACKAGES= leaves out the large packages that some tests need, and skips those tests.
PACKAGES ?= yes
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo support-desk test lint reference bench fuzz

demo: $(VENV)/.runtime
	@$(BIN)/python examples/licence_audit.py $(MODEL)

support-desk: $(VENV)/.web
	$(BIN)/python examples/support_desk $(if $(MODEL),--model $(MODEL)) $(if $(PORT),--port $(PORT))

# The tests start many Python processes, which must not each compile the source again.
test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(JOBS) $(ONLY)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.dev
	$(BIN)/python -m tests.api.reference

bench: $(VENV)/.bench
	$(BIN)/python -m tests.benchmarks $(ONLY)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz --minutes $(MINUTES) $(ONLY)

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/pip install --quiet --editable ".[all]"
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --group dev
	$(if $(PACKAGES),$(BIN)/pip install --quiet --group packages --group browser)
	@touch $@

$(VENV)/.web: $(VENV)/.runtime
	$(BIN)/pip install --quiet --group web
	@touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --group bench
	@touch $@
