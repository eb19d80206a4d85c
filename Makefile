PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NEW_ENOUGH := 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one, as in: make PYTHON=python3.12")'

.PHONY: install demo test test-long test-cluster test-gpu test-browser check format benchmarks

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(BIN)/python -c $(NEW_ENOUGH) 2>/dev/null || { $(PYTHON) -c $(NEW_ENOUGH) && $(PYTHON) -m venv --clear .venv; }
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orchestrator run quickstart

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Killed workers, nodes and drivers, the autoscaler, many more random histories, and the docs' plans in miniature.
test-long: install
	$(BIN)/pytest -m long

# Hosts in network namespaces, with Slurm and Postgres. Needs root, on Debian or Ubuntu.
test-cluster: install
	apt-get update --quiet=2
	apt-get install --quiet=2 --no-install-recommends iproute2 munge postgresql slurm-client slurmctld slurmd
	$(INSTALL) --editable '.[postgres]'
	$(BIN)/pytest -m cluster tests/cluster

# Checks every CUDA path against the CPU, and times it. Fails where torch cannot use a GPU.
test-gpu: install
	REQUIRE_GPU=1 $(BIN)/pytest tests/gpu
	$(BIN)/python -m benchmarks.device

# MLflow's UI and the reports' pages. Needs Chromium on the PATH.
test-browser: install
	$(INSTALL) --editable '.[browser]'
	$(BIN)/pytest -m browser tests/browser

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/orchestrator schema > plans/plan.schema.json
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Installs the tools that the scripts in benchmarks/ compare against. JoeyNMT's own pins would clash with MLflow's.
benchmarks: install
	$(INSTALL) --editable '.[benchmarks]'
	$(INSTALL) --no-deps joeynmt==2.3.0
