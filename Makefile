PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint fuzz interop bench constraints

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

# TensorFlow and Spark are large, so they have an environment of their own. Spark needs Java.
interop: .venv-interop/installed
	.venv-interop/bin/pytest tests/interop/test_spark.py tests/interop/test_tensorflow.py

bench: .venv/installed
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.loading

# Rewrites the pinned versions from what the environments hold.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
	.venv-interop/bin/pip freeze | grep -iE '^(keras|pyspark|tensorflow.cpu)=' >> constraints.txt

.venv-interop/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install --quiet --constraint constraints.txt --editable '.[interop]'
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
