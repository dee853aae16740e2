PYTHON ?= python3
# The number of test processes. JOBS=0 runs the tests serially.
JOBS ?= auto
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.runtime
	@$(BIN)/python examples/licence_audit.py $(MODEL)

# The tests start many Python processes, which must not each compile the source again.
test: .venv/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(JOBS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m tests.benchmarks $(ONLY)

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/pip install --quiet --editable ".[all]"
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet --group dev
	@touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install --quiet --group bench
	@touch $@
