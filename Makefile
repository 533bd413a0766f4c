PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long fuzz lint benchmark gpu

demo: .venv/.core
	$(BIN)/python -m tools.demo

test: .venv/.test
	$(BIN)/pytest -q

# The same tests, with many more faults, kills, damaged files, examples and mutations. Both print their counts.
test-long: .venv/.test
	NESTSAVE_TEST_LONG=1 $(BIN)/pytest -q

# Each target for SECONDS seconds. The corpus and the findings are kept in .fuzz/.
fuzz: .venv/.fuzz
	$(BIN)/python -m tools.fuzz $(or $(TARGETS),all) --seconds $(or $(SECONDS),60)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# SUITES="wide --quick" runs the wide benchmark.
benchmark: .venv/.benchmark
	$(BIN)/python -m benchmarks $(SUITES)

# Run this in an environment that already has torch for CUDA, cupy and the test extra.
gpu:
	$(PYTHON) -m pytest -q -m gpu
	$(PYTHON) -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.fuzz: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[fuzz]'
	touch $@

# The tests are run against one release of torch.
.venv/.test .venv/.benchmark: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e '.[$*]'
	touch $@
