PYTHON ?= python3
BIN := .venv/bin
# The stub generator pins the oldest protobuf that we support, so it gets an environment of its own.
PROTOC := .tools/protoc
SEAWEEDFS := .tools/seaweedfs
TRITON := .tools/triton
# `make oldest` keeps its environment and its run here.
OLDEST ?= .tools/oldest
# More options for `make test`, such as --no-skips.
PYTEST_FLAGS ?=

.PHONY: install demo test quick lint stubs bench gpu seaweedfs triton oldest

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(wildcard swarm/model/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

$(PROTOC)/installed:
	$(PYTHON) -m venv $(PROTOC)
	$(PROTOC)/bin/pip install --quiet grpcio-tools==1.71.0
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# The S3 server of the object storage tests.
seaweedfs: install
	$(BIN)/python scripts/fetch_seaweedfs.py $(SEAWEEDFS)

# The tests interpret and compile the GPU kernels with the Triton of the oldest PyTorch that we support.
triton: install
ifeq ($(shell uname),Linux)
	test -d $(TRITON)/triton-3.6.0.dist-info || $(BIN)/pip install --quiet --no-deps --upgrade --target $(TRITON) triton==3.6.0
endif

test: lint seaweedfs triton
	PATH="$$PATH:$(CURDIR)/$(SEAWEEDFS)/bin" $(BIN)/pytest --numprocesses 2 $(PYTEST_FLAGS)

oldest:
	$(PYTHON) scripts/check_oldest.py $(OLDEST)

quick: install
	$(BIN)/pytest -m 'not slow'

lint: install $(PROTOC)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/stubs $(PROTOC)/bin/python --check

stubs: $(PROTOC)/installed
	scripts/stubs $(PROTOC)/bin/python

# `make gpu PYTHON=python3` uses that environment as it is, and installs nothing.
ifeq ($(origin PYTHON),command line)
gpu:
	$(PYTHON) -m benchmarks.gpu
else
gpu: install
	$(BIN)/python -m benchmarks.gpu
endif

bench: install
	$(BIN)/python -m benchmarks.train_throughput
	$(BIN)/python -m benchmarks.device_groups
	$(BIN)/python -m benchmarks.dpo
	$(BIN)/python -m benchmarks.grpo
	$(BIN)/python -m benchmarks.transport
	$(BIN)/python -m benchmarks.pipeline_idle
	$(BIN)/python -m benchmarks.coordinator_load
	$(BIN)/python -m benchmarks.dashboard
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.memory_options
	$(BIN)/python -m benchmarks.in_backward
	$(BIN)/python -m benchmarks.planner
	$(BIN)/python -m benchmarks.planner_groups
	$(BIN)/python -m benchmarks.slow_links
	$(BIN)/python -m benchmarks.train_faults
	$(BIN)/python -m benchmarks.backups
	$(BIN)/python -m benchmarks.repartition
	$(BIN)/python -m benchmarks.train_soak
	$(BIN)/python -m benchmarks.train_soak --sole-holders
	$(BIN)/python -m benchmarks.simulation
	$(BIN)/python -m benchmarks.serve_faults
	$(BIN)/python -m benchmarks.serve_throughput 16-bit int8 int4 transformers prefix speculation
	$(BIN)/python -m benchmarks.serve_structured
	$(BIN)/python -m benchmarks.serve_fairness
	$(BIN)/python -m benchmarks.serve_gaps
	$(BIN)/python -m benchmarks.serve_engine
	$(BIN)/python -m benchmarks.serve_offload
	$(BIN)/python -m benchmarks.serve_groups
	$(BIN)/python -m benchmarks.serve_soak
	$(BIN)/python -m benchmarks.sdk_checks
	$(BIN)/python -m benchmarks.compression speed memory
	$(BIN)/python -m benchmarks.volunteers
