# Each target sets up .venv first if it has to.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STAMP := $(VENV)/.installed

.PHONY: demo test test-gpu test-cutlass report lint format setup clean

demo: setup
	@mkdir -p build
	$(BIN)/gemm-opt examples/linear_gelu.mlir --emit=ptx -o build/linear_gelu.ptx
	$(BIN)/gemm-run examples/linear_gelu.mlir --m=256 --n=384 --k=128

test: setup
	$(BIN)/lit --succinct --verbose test
	$(BIN)/pytest -n auto --dist worksteal

test-gpu: setup
	$(BIN)/pytest --gpu

# Only the headers of these packages are needed.
test-cutlass: setup
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps \
		nvidia-cutlass==4.2.0.0 'nvidia-cuda-cccl>=13,<14'
	$(BIN)/pytest -m cutlass test/simulator/foreign/test_cutlass.py

report: setup
	$(BIN)/python -m bench.report

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(if $(wildcard bench/*.py),$(BIN)/mypy bench)

format: setup
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

setup: $(STAMP)

$(STAMP): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("gemmc needs Python 3.10 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@# pip leaves an editable package without bytecode, which slows a first compile by a sixth.
	$(BIN)/python -m compileall -q $(wildcard python/gemmc/*/) python/gemmc/__init__.py
	@touch $@

clean:
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
