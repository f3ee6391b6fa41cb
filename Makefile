PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: train test lint deploy-check gpu-check

train: .venv/installed
	$(BIN)/qfleet train pong --until-score 18 $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root and Debian's packages: see docs/deploy.md.
deploy-check: .venv/installed-dev
	$(BIN)/pytest tests/deploy_check/check_*.py $(ARGS)

# Each part is meant to end within 10 minutes on one H100 with 16 cores.
GPU_RUNS := $(addprefix gpu-check-,presets fleet pong games benchmark btr)
CHECK_DEVICE ?= cuda
.PHONY: gpu-found gpu-check-engine $(GPU_RUNS)

gpu-check: gpu-check-engine $(GPU_RUNS)

gpu-check-engine: gpu-found
	$(BIN)/python -m pytest -m cuda tests/test_cuda.py $(ARGS)

$(GPU_RUNS): gpu-check-%: $(if $(filter cuda,$(CHECK_DEVICE)),gpu-found,.venv/installed-dev)
	CHECK_DEVICE=$(CHECK_DEVICE) $(BIN)/python -m pytest -raP --maxfail 3 --durations 0 \
		tests/gpu_check.py::test_$* $(ARGS)

gpu-found: .venv/installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Setting up .venv, which takes a few minutes the first time."
	$(INSTALL) .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	@touch $@
