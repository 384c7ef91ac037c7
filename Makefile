PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2

.PHONY: run test test-more lint gpu

run: .venv/.installed
	$(BIN)/addnorm
	$(BIN)/addnorm experiment=compare

test: .venv/.installed
	$(PYTEST) -m "not slow and not triton and not pretrained and not gpu"

# What `make test` leaves out: processes, compilers, Triton's interpreter and four models from Hugging Face.
test-more: .venv/.developer
	$(PYTEST) -m "slow or triton or pretrained"

lint: .venv/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy _addnorm.py blocks experiments

gpu: .venv/.installed
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch sees no CUDA device.')"
	$(BIN)/pytest -m gpu
	$(BIN)/addnorm experiment=benchmark benchmark=gpu

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[test]"
	touch $@

.venv/.developer: .venv/.installed
	$(PIP) --editable ".[test,dev]"
	touch $@
