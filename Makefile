PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0

.PHONY: demo test test-all lint bench

demo: $(VENV)/has-core
	@$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2

# With the slow tests, and those that need an extra. Those that need 6 GB are one group, and run in turn.
test-all: $(VENV)/has-all
	$(BIN)/python -m pytest -m '' -n 2 --dist loadgroup

# mypy reads the types of the extras too.
lint: $(VENV)/has-all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "shapewise needs Python 3.11 or later; name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: PACKAGES := .
$(VENV)/has-test: PACKAGES := '.[test]'
$(VENV)/has-bench: PACKAGES := '.[bench]' $(TORCH)
$(VENV)/has-all: PACKAGES := '.[test,lint,onnx,plot,report,models]' $(TORCH) onnxruntime transformers selenium

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable $(PACKAGES)
	@touch $@
