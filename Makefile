PYTHON ?= python3
# ArviZ 1.x needs Python 3.12 or later. pyenv's shim needs telling which version to run.
PYTHON_312 ?= PYENV_VERSION=$$(pyenv latest 3.12 2>/dev/null) python3.12
BIN := .venv/bin
BIN_312 := .venv312/bin
ARVIZ_TESTS := tests/analysis

.PHONY: demo test lint test-wheel docs

demo: .venv/.installed
	$(BIN)/python -m examples.demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The wheel and a git install, away from the checkout, with only the required dependencies.
# This environment has ArviZ 1.x, so the ArviZ tests run again in it.
test-wheel: .venv/.installed-dev
	test -x $(BIN_312)/pip || $(PYTHON_312) -m venv .venv312
	bash .ci/check-wheel $(BIN) $(BIN_312)
	$(BIN_312)/pip install -q pytest pytest-xdist
	$(BIN_312)/python -c "import arviz; assert arviz.__version__.startswith('1.')"
	OMP_NUM_THREADS=1 $(BIN_312)/pytest -q -n 2 --dist loadfile $(ARVIZ_TESTS)

docs: .venv/.installed-dev
	$(BIN)/python -m docs.build_reference site

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
