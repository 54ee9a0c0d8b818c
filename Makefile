PYTHON ?= python3
PYTHON_3_12 ?= python3.12
BIN := .venv/bin
# Installing compiles no bytecode, which is slow, so each module must keep its own on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick checks slow lint docs installs browser fuzz storage oldest interop bench growth peers constraints

demo: .venv/installed
	$(BIN)/python pipelines/train.py

test: lint checks docs

# Three processes on two cores, as many tests wait for servers.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile

quick: .venv/installed
	$(PYTEST) -m 'not slow and not integration'

# The quick tests, and those with workers, ranks, a cluster and remote storage.
checks: .venv/installed
	$(PYTEST) -m 'not slow'

slow: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir build/docs/.doctrees docs build/docs
	$(BIN)/pytest --quiet tests/site/test_site.py

# It makes two environments of its own, and installs the last commit into each.
installs: .venv/installed
	$(BIN)/pytest tests/site/test_installs.py

# Needs chromium on PATH.
browser: .venv/browser-installed docs
	$(BIN)/pytest tests/browser/test_*.py

fuzz: .venv/installed
	$(BIN)/python tests/fuzz.py --seconds 120

# Against every address in DASKLOAD_TEST_STORAGE.
storage: .venv/installed
	$(BIN)/pytest tests/real_storage/test_storage.py

oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile

# TensorFlow, Spark, JAX, XGBoost, scanpy and scvi-tools are large, so they have an environment of their own.
# Spark needs Java.
interop: .venv-interop/installed
	.venv-interop/bin/pytest tests/interop/test_*.py

bench: .venv/installed peers
	$(BIN)/python -m benchmarks

growth: .venv/installed
	$(BIN)/python -m benchmarks.growth

peers: .venv-peers/installed .venv-annbatch/installed .venv-trees/installed

# Rewrites the pinned versions from what the environments hold.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
	.venv-interop/bin/pip freeze | grep -iE '^(jax|jaxlib|keras|pyspark|scanpy|scvi.tools|tensorflow.cpu|xgboost.cpu)=' >> constraints.txt
	.venv-peers/bin/pip freeze | sed 's/+cpu$$//' > benchmarks/peers/requirements.txt
	.venv-annbatch/bin/pip freeze > benchmarks/peers/requirements-annbatch.txt
	.venv-trees/bin/pip freeze > benchmarks/peers/requirements-trees.txt

.venv-interop/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install --quiet --constraint constraints.txt --editable '.[interop]'
	touch $@

# Each lower bound becomes a pin. uv finds tools that suit them, where pip would search for long.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	sed '1,/^\[project\]/d' $< | grep -oE '[A-Za-z0-9._-]+>=[0-9.]+' | sed 's/>=/==/' > .venv-oldest/pins.txt
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --constraint .venv-oldest/pins.txt --editable '.[dev]'
	touch $@

# The lists are complete. Without --no-deps, litdata would bring torchvision, which it can spare.
.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-deps --requirement $<
	touch $@

.venv-annbatch/installed: benchmarks/peers/requirements-annbatch.txt
	$(PYTHON_3_12) -m venv .venv-annbatch
	.venv-annbatch/bin/pip install --quiet --no-deps --requirement $<
	touch $@

# PECOS needs NumPy 1. Its linear model can spare torch and transformers.
.venv-trees/installed: benchmarks/peers/requirements-trees.txt
	$(PYTHON) -m venv .venv-trees
	.venv-trees/bin/pip install --quiet --no-deps --requirement $<
	touch $@

.venv/browser-installed: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[browser]'
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
