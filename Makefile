PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed file takes longer than installing them all. Python compiles those that it imports.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
TESTS := not slow and not triton and not pretrained and not rare and not gpu

.PHONY: run test test-more test-all lint docs gpu

run: .venv/.installed
	$(BIN)/addnorm
	$(BIN)/addnorm experiment=compare

test: .venv/.installed
	$(PYTEST) -m "$(TESTS)"

# All but the rare tests: the quick ones, and sweeps, processes, compilers and other libraries.
test-more: .venv/.developer
	$(MAKE) test TESTS="not rare and not gpu"

test-all: .venv/.developer
	$(PYTEST)

lint: .venv/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy blocks experiments

docs: .venv/.developer
	$(BIN)/python docs/tools/write_api.py
	$(BIN)/python docs/tools/draw_diagrams.py

gpu: .venv/.installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no CUDA device.')"
	$(BIN)/pytest -m gpu
	$(BIN)/addnorm experiment=benchmark benchmark=gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[test]"
	touch $@

.venv/.developer: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[test,dev]"
	touch $@ .venv/.installed
