PYTHON ?= python3
DEVICE ?= cpu
ARGS ?= pruning --quick
BIN := .venv/bin
# The demo and the experiments need few packages. They get a small environment, unless the full one
# is there.
DEMO_ENV := $(if $(wildcard .venv/installed),.venv,.venv-demo)

# Packages are installed without bytecode, since most of their modules are never imported. Python
# must then be free to cache the others, or each process compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo experiment distilgpt2 bench bench-peers bench-gpu support format

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal --device $(DEVICE)

# On Linux, PyPI's torch brings gigabytes of CUDA libraries. For the CPU build alone, run
#   make demo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
demo: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/python examples/demo.py

# For example: make experiment ARGS="figure2a --data usps"
experiment: $(DEMO_ENV)/installed
	$(DEMO_ENV)/bin/python -m experiments $(ARGS)

distilgpt2: .venv/installed
	$(BIN)/python examples/distilgpt2.py

bench: .venv/installed
	$(BIN)/python -m benchmarks.layers
	$(BIN)/python -m benchmarks.traces
	$(BIN)/python -m benchmarks.samples
	$(BIN)/python -m benchmarks.products
	$(BIN)/python -m benchmarks.inputs
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.poisson
	$(BIN)/python -m benchmarks.inference
	$(BIN)/python -m benchmarks.approximations
	$(BIN)/python -m benchmarks.gauss_newton
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.spectrum
	$(BIN)/python -m benchmarks.budget
	$(BIN)/python -m benchmarks.recompute
	$(BIN)/python -m benchmarks.dynamics
	$(BIN)/python -m benchmarks.monitor
	$(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed

bench-peers: .venv/peers/installed
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.peers_kronecker
	PYTHONPATH=.venv/peers $(BIN)/python -m benchmarks.peers

bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

support: .venv/installed
	$(BIN)/python -m tests.helpers.support

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The peers get a folder of their own, since opt_einsum would change torch.einsum in the tests.
.venv/peers/installed: .venv/installed benchmarks/peers.txt
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(@D) --requirement benchmarks/peers.txt
	touch $@

.venv/installed: EXTRA := dev
.venv-demo/installed: EXTRA := demo
.venv/installed .venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable ".[$(EXTRA)]"
	touch $@
