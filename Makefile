PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-gpu benchmark install

demo: install
	$(BIN)/python run.py fit --config configs/xprompt_demo.yaml

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2

test-gpu: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --gpu tests/gpu

benchmark: .venv/installed-dev .venv-adapters/installed
	$(BIN)/python -m benchmarks $(BENCHMARK_ARGS)

install: .venv/installed

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; assert sys.version_info >= (3, 15)' 2>/dev/null \
		|| { echo "xprops needs Python 3.15. Delete .venv, and run make with PYTHON=python3.15."; exit 1; }
	$(BIN)/pip install -q -r requirements.txt
	touch $@

# W&B's `sweeps` expands the sweep files in tests. It runs with NumPy 2, but its requirements would downgrade NumPy.
.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps sweeps==0.3.0
	touch $@

.venv-adapters/installed: benchmarks/requirements-adapters.txt
	$(PYTHON) -m venv .venv-adapters
	.venv-adapters/bin/pip install -q -r $<
	touch $@
