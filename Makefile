# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test golden lint

demo: $(VENV)/installed
	$(BIN)/python -m tilefuse demo

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n 2 $(PYTEST_ARGS)

golden: $(VENV)/installed-test
	PYTHONPATH=.:tests:tests/support $(BIN)/python -m golden.record $(GOLDEN_ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
