PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: run test-quick test test-all test-xla zoo lint

run: .venv/.ready
	$(BIN)/python -m trainer +experiment=sd_unet_te $(ARGS)

test-quick: .venv/.ready
	$(PYTEST) -m "not wide" --smoke $(ARGS)

test: .venv/.ready
	$(PYTEST) -m "not wide" $(ARGS)

test-all: .venv/.ready
	$(PYTEST) $(ARGS)

test-xla: .venv-xla/.ready
	.venv-xla/bin/python -m pytest -n 2 tests/xla $(ARGS)

zoo: .venv-zoo/.ready
	.venv-zoo/bin/python -m benchmarks.zoo $(ARGS)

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
	.venv-xla/bin/pip install --quiet --editable '.[xla,video,test]' 'torch-xla[pallas]'
	touch $@

# torchvision needs the very torch that it was built for.
.venv-zoo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-zoo
	.venv-zoo/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm --editable '.[test]'
	touch $@
