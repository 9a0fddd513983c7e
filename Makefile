PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint bench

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

# One marker for each extra that is installed.
.venv/demo .venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
