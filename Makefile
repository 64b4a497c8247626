SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Tests that start no job and no server.
QUICK := tests/test_{manual,patches}.py tests/compat tests/diagnose tests/data/check tests/data/test_naming.py \
	tests/auto3dseg/test_{algo,placement,restart}.py tests/bundle/test_planning.py \
	tests/ddp/test_{launch_order,loops,placement}.py tests/devices/test_{choice,inventory,ranks}.py \
	tests/handlers/test_{exact_validation,resilience}.py tests/label/test_{conf,subclassing}.py \
	tests/memory/test_{policy,validation}.py tests/status/test_keeper.py \
	tests/tracking/test_{points,prepare,spool}.py tests/training/test_{ending,exact_resume,fingerprint}.py

.PHONY: check install demo gpu-rehearsal gpu-wheels lint test test-all test-gpu test-versions test-windows

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/stack.txt -e ".[demo]"
	$(BIN)/pip install -q --no-deps --no-build-isolation -r requirements/label.txt
	$(BIN)/pip install -q --no-warn-conflicts --only-binary :all: -r requirements/label-imports.txt
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/older -r requirements/older.txt
	touch $@

demo: $(INSTALLED)
	$(BIN)/monai-ddp demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -q -n 2 --dist loadfile $(QUICK)

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile --durations 10

test-all: $(INSTALLED)
	$(BIN)/pip install -q --no-deps --only-binary :all: -r requirements/pathology.txt -r requirements/postgres.txt
	$(BIN)/pytest -n 2 --dist loadfile -m ""

# These two need micromamba, and the second Wine. STACKS names some of those in requirements/versions.txt.
test-versions: $(INSTALLED)
	$(BIN)/python -m tests.stacks $(STACKS)

test-windows: $(INSTALLED)
	$(BIN)/python -m tests.stacks windows -- -m ""

test-gpu: $(INSTALLED)
	$(BIN)/python -m tests.gpu --installed
	$(BIN)/pytest -m "" -rs tests/gpu/test_auto3dseg.py

# For `python -m tests.gpu` on a machine without a network: see docs/gpu-kit.md.
gpu-wheels:
	$(PYTHON) -m tests.gpu.wheels

gpu-rehearsal: $(INSTALLED)
	$(BIN)/python -m tests.gpu.rehearsal
