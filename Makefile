PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS)
BUILD := pyproject.toml setup.py $(wildcard wlprof/*/*.c wlprof/*/*/*.c) .ci/constraints.txt
BENCHMARKS := $(filter-out __init__ harness,$(basename $(notdir $(wildcard benchmarks/*.py))))

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test quick lowest lint bench spark installs

demo: .venv/demo.stamp
	$(BIN)/wlprof demo --check

test: .venv/dev.stamp
	.ci/tools
	$(PYTEST) -m "not spark" --durations=20

quick: .venv/dev.stamp
	$(PYTEST) -m "not slow and not spark" --ignore tests/engines

lowest: .venv/dev.stamp
	.ci/tools
	.ci/lowest

spark: .venv/spark.stamp
	$(BIN)/pytest -m spark

installs:
	.ci/installs

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m pip install --quiet --no-deps onnxruntime-genai==0.18.0
	status=0; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: $(BUILD) | $(BIN)/python
	$(INSTALL) '.[onnxruntime]'
	touch $@

.venv/%.stamp: $(BUILD) | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
