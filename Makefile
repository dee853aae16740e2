PYTHON ?= python3
# The number of test processes. JOBS=0 runs the tests serially.
JOBS ?= auto
# How long `make fuzz` runs.
MINUTES ?= 10
# PACKAGES= leaves out the large packages that some tests need, and skips those tests.
PACKAGES ?= yes
VENV := .venv
BIN := $(VENV)/bin
UV := $(BIN)/uv --quiet --no-python-downloads
LOWEST := $(VENV)/lowest
HARNESS := $(VENV)/harness
# The tests that lean on the dependencies, without those that mostly wait.
LOWEST_TESTS := \
	tests/test_packaging.py tests/spec tests/records tests/cli/test_cli.py tests/cli/test_data.py \
	tests/api/test_opentelemetry.py tests/api/test_native_cancellation.py \
	tests/core/test_dataframes.py tests/core/test_pydantic_ai_tools.py \
	tests/limits/test_budgets.py tests/model/test_private_names.py tests/model/test_providers.py \
	tests/mcp/test_mcp_tools.py tests/mcp/test_mcp_schemas.py tests/notebook/test_live.py \
	$(addprefix tests/sandbox/test_,$(addsuffix .py,dataframes hostile_dataframes formats \
		private_names python_state lua_state lua_library language_layer types values time_zones)) \
	tests/store/test_formats.py tests/store/test_dataframes.py tests/store/test_tenants.py \
	tests/temporal/test_dataframes.py tests/temporal/test_trees.py::test_opentelemetrys_trace_crosses

.PHONY: demo support-desk test test-lowest test-wheel lint reference bench fuzz

demo: $(VENV)/.runtime
	@$(BIN)/python examples/licence_audit.py $(MODEL)

support-desk: $(VENV)/.web
	$(BIN)/python examples/support_desk $(if $(MODEL),--model $(MODEL)) $(if $(PORT),--port $(PORT))

# The tests start many Python processes, which must not each compile the source again.
test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(JOBS) $(ONLY)

test-lowest: $(VENV)/.lowest
	PYTHONDONTWRITEBYTECODE= $(LOWEST)/bin/pytest -n $(JOBS) $(or $(ONLY),$(LOWEST_TESTS))

# This runs in a temporary folder, from which the checkout cannot be imported.
test-wheel: $(VENV)/.uv
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(UV) build --wheel --out-dir "$$away"; \
	$(UV) venv --python $(PYTHON) "$$away/venv"; \
	$(UV) pip install --python "$$away/venv" "$$(echo "$$away"/*.whl)[all]"; \
	cp README.md .ci/run_readme.py examples/licence_audit.py "$$away"; \
	cd "$$away"; \
	venv/bin/python -I run_readme.py; \
	venv/bin/python -I licence_audit.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.dev
	$(BIN)/python -m tests.api.reference

bench: $(VENV)/.bench $(VENV)/.harness
	HARNESS_PYTHON=$(HARNESS)/bin/python $(BIN)/python -m tests.benchmarks $(ONLY)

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

$(VENV)/.uv: $(VENV)/.runtime
	$(BIN)/pip install --quiet --group uv
	@touch $@

# The first install fails unless the bounds fit together. In the second, they overrule what the
# tests' own tools ask for, which would otherwise raise some of them unnoticed.
$(VENV)/.lowest: $(VENV)/.uv
	$(PYTHON) -m venv --clear $(LOWEST)
	$(UV) pip compile --python $(LOWEST) --resolution lowest-direct --no-deps --all-extras \
		--output-file $(LOWEST)/bounds.txt pyproject.toml
	$(UV) pip install --python $(LOWEST) --constraints $(LOWEST)/bounds.txt --editable ".[all]"
	$(UV) pip install --python $(LOWEST) --overrides $(LOWEST)/bounds.txt --resolution lowest-direct \
		--group dev --group packages --group browser
	@touch $@

$(VENV)/.web: $(VENV)/.runtime
	$(BIN)/pip install --quiet --group web
	@touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --group bench
	@touch $@

# pydantic-ai-harness pins its own pydantic-ai, so it cannot share an environment with this package.
$(VENV)/.harness: $(VENV)/.runtime
	$(PYTHON) -m venv --clear --without-pip $(HARNESS)
	$(BIN)/pip --python $(HARNESS) install --quiet --group harness
	@touch $@
