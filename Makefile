PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint fuzz bench constraints

demo: .venv/installed
	$(BIN)/python pipelines/train.py

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: .venv/installed
	$(BIN)/python tests/fuzz.py --seconds 120

bench: .venv/installed
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.loading

# Rewrites the pinned versions from what .venv holds.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
