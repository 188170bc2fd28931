PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.ready
	$(BIN)/python -m trainer +experiment=sd_unet_te $(ARGS)

test: .venv/.ready
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
