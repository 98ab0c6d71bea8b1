PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CHART := charts/ascend-operator
DIST ?= dist

.PHONY: demo test check lint lint-engine test-unit test-engine test-cluster generate lock bench dist coverage

demo: $(INSTALLED)
	@$(BIN)/aisctl demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m tests.support.run_all $(ARGS)

# For daily use: no cluster and no engine.
check: lint test-unit

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	"$$($(BIN)/python -m tests.support.tools)/helm" lint --strict $(CHART)

lint-engine: $(INSTALLED)
	$(BIN)/mypy --config-file runtime/mypy-engine.ini \
		--python-executable "$$($(BIN)/aisctl sandbox run -- sh -c 'command -v python')"

test-unit: $(INSTALLED)
	$(BIN)/pytest -q tests/unit $(ARGS)

# The unit tests' coverage. Engines and clusters run in other processes, which it does not see.
coverage: $(INSTALLED)
	$(BIN)/pytest -q tests/unit --cov=ascend_operator --cov=ascend_runtime --cov-report=term:skip-covered $(ARGS)

test-engine: $(INSTALLED)
	$(BIN)/python -m tests.support.models
	$(if $(AIS_ALL_TESTS),$(BIN)/python -m tests.support.releases)
	$(BIN)/aisctl sandbox run -- pytest -q tests/engine $(ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/pytest -q tests/cluster $(ARGS)

generate: $(INSTALLED)
	$(BIN)/python -m tests.support.releases
	$(BIN)/aisctl sandbox run -- python scripts/engine_facts.py
	$(BIN)/python scripts/pod_schema.py
	$(BIN)/python scripts/generate.py

lock: $(INSTALLED)
	$(BIN)/python scripts/lock.py

# The wheel and the chart of this version, in dist/.
dist: $(INSTALLED)
	$(BIN)/python -m hatchling build --target wheel --directory $(DIST)
	"$$($(BIN)/python -m tests.support.tools)/helm" package $(CHART) --destination $(DIST)

bench: $(INSTALLED)
	$(BIN)/python -m tests.support.models
	$(BIN)/aisctl sandbox run -- python -m benchmarks.dbo
	$(BIN)/aisctl sandbox run -- python -m benchmarks.exchange
	$(BIN)/aisctl sandbox run -- python -m benchmarks.replay
	$(BIN)/python -m benchmarks.kv_pool
	$(BIN)/python -m benchmarks.autoscaling
	$(BIN)/python -m benchmarks.controller
	$(BIN)/python -m benchmarks.controller_loop
	$(BIN)/python -m benchmarks.router
	$(BIN)/python -m benchmarks.router_choice
	$(BIN)/python -m benchmarks.router_trace
	$(BIN)/python -m benchmarks.router_long_prompts
	$(BIN)/python -m benchmarks.gateway

$(INSTALLED): pyproject.toml requirements/dev.txt runtime/ascend_runtime/pins.py
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one with: make PYTHON=python3.12")'
	@echo "Installing the locked dependencies into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --require-hashes --no-deps -r requirements/dev.txt
	@$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

include images.mk
