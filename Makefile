PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test bench gpu-check lint docs wheel-check lowest-check

demo: .venv/.installed
	$(BIN)/python experiments/main.py --config=configs/quickstart.py --workdir=runs/quickstart

quick: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist=worksteal -m "not slow"

test: .venv/.installed-dev .venv/.installed-text
	$(BIN)/python -m pytest -q -n 2 --dist=worksteal

bench: .venv/.installed-bench
	$(BIN)/python experiments/benchmarks/main.py $(BENCH)

gpu-check: .venv/.installed-dev
	$(BIN)/python experiments/gpu_check.py $(CHECK)

lint: .venv/.installed-dev .venv/.installed-text
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

wheel-check: .venv/.installed-dev
	.ci/check-wheel

lowest-check: .venv/.installed-dev
	.ci/check-lowest

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Entangle needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.installed-%: pyproject.toml setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@ .venv/.installed
