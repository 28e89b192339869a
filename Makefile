PYTHON ?= python3
BIN := .venv/bin
# A file's tests stay in one process, which then builds their study once.
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

.PHONY: install demo dev lint check test quick-tests all-tests demo-test bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev,dask,postgres,s3]"
	touch $@

demo: install
	$(BIN)/wsi-assets demo demo

dev: install
	PATH="$(CURDIR)/$(BIN):$$PATH" DAGSTER_HOME="$(CURDIR)/dagster_home" dagster dev

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Lint runs beside the tests.
check: install
	$(MAKE) --no-print-directory --jobs 2 lint quick-tests

test: install
	$(MAKE) --no-print-directory --jobs 2 lint all-tests

quick-tests: install
	$(PYTEST) --numprocesses 2 -m "not slow"

all-tests: install
	$(BIN)/python -m compileall -q wsi_assets  # Where Python may not cache it, each of the tests' processes would.
	$(PYTEST) --numprocesses 3 -m "not real_demo"  # One more than two cores, since many tests wait for a server.

demo-test: install
	$(BIN)/pytest -m real_demo wsi_assets_tests/cli/test_demo.py

bench: install
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done
