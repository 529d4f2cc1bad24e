PYTHON ?= python3
# The oldest NumPy and SciPy have no wheels for later versions, and ArviZ 1.x needs 3.12 or later.
# pyenv's shims need telling which version to run.
PYTHON_311 ?= PYENV_VERSION=$$(pyenv latest 3.11 2>/dev/null) python3.11
PYTHON_312 ?= PYENV_VERSION=$$(pyenv latest 3.12 2>/dev/null) python3.12
BIN := .venv/bin
BIN_312 := .venv312/bin
BIN_OLDEST := .venv-oldest/bin
PYTEST := pytest -q -n 2 --dist worksteal
ARVIZ_TESTS := tests/analysis
OLDEST_TESTS := tests/core tests/models tests/fitting tests/guides tests/networks tests/analysis \
	tests/test_released_files.py

.PHONY: demo test lint test-wheel test-oldest docs

demo: .venv/.installed-demo
	$(BIN)/python -m examples.demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The wheel and a git install, away from the checkout, with only the required dependencies.
# This environment has ArviZ 1.x, so the ArviZ tests run again in it.
test-wheel: .venv/.installed-dev
	test -x $(BIN_312)/pip || $(PYTHON_312) -m venv .venv312
	bash .ci/check-wheel $(BIN) $(BIN_312)
	$(BIN_312)/pip install -q hypothesis pytest pytest-xdist scikit-learn
	$(BIN_312)/python -c "import arviz; assert arviz.__version__.startswith('1.')"
	OMP_NUM_THREADS=1 $(BIN_312)/$(PYTEST) $(ARVIZ_TESTS)

# Every required package at its lower bound in pyproject.toml.
test-oldest: .venv-oldest/.installed
	OMP_NUM_THREADS=1 $(BIN_OLDEST)/$(PYTEST) $(OLDEST_TESTS)

docs: .venv/.installed-docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build
	@echo "Open site/index.html. For search, serve it: $(BIN)/python -m http.server -b 127.0.0.1 -d site"

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-%: .venv/.installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

.venv-oldest/.installed: pyproject.toml .ci/lowest_versions.py
	test -x $(BIN_OLDEST)/pip || $(PYTHON_311) -m venv .venv-oldest
	$(BIN_OLDEST)/python .ci/lowest_versions.py >.venv-oldest/lowest.txt
	$(BIN_OLDEST)/pip install -q -r .venv-oldest/lowest.txt -e ".[test]"
	touch $@
