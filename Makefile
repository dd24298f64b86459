# Each target sets up what it needs in $(VENV). Only Python 3.11 or later and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-cluster test-lowest lint bench dist

demo: $(VENV)/.installed
	$(BIN)/kmedist demo

# Processes share the cores here, so threads within each would only contend.
test test-lowest: export OMP_NUM_THREADS = 1
test test-lowest: export OPENBLAS_NUM_THREADS = 1

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist loadfile $(TESTS)

# Needs root, and what tests/services/install installs.
test-cluster: $(VENV)/.services-installed
	$(BIN)/pytest -q tests/services --ignore tests/services/test_faults.py
	# Apart, since threads that start within its network namespace stay there.
	$(BIN)/pytest -q tests/services/test_faults.py

# With the oldest version of each dependency that pyproject.toml allows.
test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/pytest -q -n 2 --dist loadfile $(TESTS)

lint: $(VENV)/.lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/pip install -q -e '.[bench]'
	$(BIN)/python -m benchmarks $(BENCHMARKS)

# The wheel, and the source distribution, which also has pipelines/ and deploy/.
dist: $(VENV)/.installed
	$(BIN)/hatchling build

# Python compiles the modules that it imports, which are few of those installed.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kmedist needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e '.[test]'
	touch $@

$(VENV)/.lint-installed: $(VENV)/.installed
	$(BIN)/pip install -q --no-compile -e '.[lint]'
	touch $@

$(VENV)/.services-installed: $(VENV)/.installed
	$(BIN)/pip install -q --no-compile -e '.[s3]' dask-jobqueue dockerfile-parse jsonschema
	touch $@

.venv-lowest/.installed: $(VENV)/.installed
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install -q --python .venv-lowest --resolution lowest-direct -e '.[test]' 'lifelines>=0.30'
	touch $@
