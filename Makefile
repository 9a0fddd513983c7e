PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN = .venv/bin

.PHONY: demo test lint bench scann

demo: .venv/demo
	$(BIN)/python demo.py $(if $(PHOTOS),"$(PHOTOS)")

test: lint
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m bench search

# ScaNN has no build past Python 3.13.
scann: PYTHON = python3.13
scann:
	$(PYTHON) -m venv --clear .venv/scann
	.venv/scann/bin/pip install --quiet "scann>=1.4.2" "threadpoolctl>=3.8"

# One marker for each extra that is installed.
.venv/demo .venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
