PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
LOCK := $(BIN)/uv pip compile pyproject.toml --quiet --universal --no-annotate --custom-compile-command "make lock"

.PHONY: setup demo test test-slow lock

setup: .venv/installed .venv/browser
	@$(BIN)/python -c "from objdisc.workflows.download_weights import download_weights; download_weights()"

# The requirements files lock every transitive dependency, so pip resolves nothing.
.venv/runtime: .python-version pyproject.toml requirements.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-deps -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.venv/installed: .venv/runtime requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps -r requirements-dev.txt
	$(BIN)/pip check
	touch $@

# For the report's tests: the system's Chromium if there is one or it can be installed, and otherwise Playwright's.
.venv/browser: .venv/installed
	command -v chromium || (test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -qqy --no-install-recommends chromium) \
		|| $(BIN)/playwright install --only-shell chromium
	touch $@

demo: .venv/runtime
	$(BIN)/objdisc demo --out runs/demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	$(BIN)/pytest -m "not slow"

test-slow: setup
	$(BIN)/pytest -m slow

# Moves both lock files to the latest releases that pyproject.toml allows.
lock: .venv/installed
	$(LOCK) --upgrade --all-extras --group dev --output-file requirements-dev.txt
	$(LOCK) --upgrade --constraints requirements-dev.txt --output-file requirements.txt
