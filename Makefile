PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-xla lint

run: .venv/.ready
	$(BIN)/python -m trainer +experiment=sd_unet_te $(ARGS)

test: .venv/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-xla: .venv-xla/.ready
	.venv-xla/bin/python -m pytest -n 2 tests/xla $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run launch/*.sh

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

.venv-xla/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet --editable '.[xla,test]'
	touch $@
