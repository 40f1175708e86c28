PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin

.PHONY: test demo distilgpt2 bench bench-peers bench-gpu support format

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal --device $(DEVICE)

demo: .venv/installed
	$(BIN)/python examples/demo.py

distilgpt2: .venv/installed
	$(BIN)/python examples/distilgpt2.py

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.spectrum
	$(BIN)/python -m benchmarks.budget
	$(BIN)/python -m benchmarks.recompute
	$(BIN)/python -m benchmarks.dynamics
	$(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed

bench-peers: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[peers]"
	$(BIN)/python -m benchmarks.peers

bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

support: .venv/installed
	$(BIN)/python -m tests.helpers.support

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
