PYTHON ?= python3
# The torch to develop against; any from 2.7 on will do.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.installed
export PATH := $(BIN):$(PATH)

.PHONY: install conformance check test lint docs pictures versions proto mutants races simulate signals soak stress differential

install: $(READY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[test,dev,docs,plot,prometheus,tensorboard,s3]'
	touch $(VENV)/.runnable $@

# Not quiet: torch can take minutes to download.
$(VENV)/.runnable: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[test]'
	touch $@

# ARGS=--help shows how to run a part.
conformance: $(VENV)/.runnable
	$(BIN)/rpcbackends conformance $(ARGS)

check: lint
	$(BIN)/rpcbackends conformance --backend hybrid

test: $(READY)
	$(BIN)/pytest -n 2
	$(BIN)/python -m tests.compat.torch_suite

lint: $(READY)
	$(BIN)/pre-commit run --all-files

# Open build/docs/index.html. From scratch, as the reference depends on all the code.
docs: $(READY)
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees --fresh-env . build/docs

# Needs Graphviz and chromium. ARGS names some of them, as in ARGS=speed.
pictures: $(READY)
	$(BIN)/python -m scripts.draw_pictures $(ARGS)

# Needs micromamba. ARGS=--help shows how to run a part.
versions:
	$(PYTHON) scripts/try_versions.py $(ARGS)

# The oldest supported generator needs its own protobuf, and PYTHON=python3.11 or 3.12.
proto:
	$(PYTHON) -m venv $(VENV)/protoc
	$(VENV)/protoc/bin/python -m pip install --quiet --only-binary :all: 'grpcio-tools==1.62.*' 'setuptools<80'
	$(VENV)/protoc/bin/python scripts/generate_proto.py

mutants: $(READY)
	$(BIN)/python tests/mutants/run.py

races: $(READY)
	$(BIN)/python -m tests.mutants.search_races

# FIRST=3334 goes on with other seeds.
simulate: $(READY)
	$(BIN)/pytest -n 2 tests/simulation/test_promises.py --rpc-seeds 3334 --rpc-first-seed $(or $(FIRST),0)
	$(BIN)/pytest tests/simulation/test_crowds.py --rpc-seeds 500 --rpc-first-seed $(or $(FIRST),0)
	$(BIN)/pytest tests/simulation/test_promises.py -k fixed --rpc-seeds 1000 --rpc-check-replay
	$(BIN)/pytest tests/simulation/test_promises.py tests/simulation/test_crowds.py -k "not fixed" --rpc-seeds 50 --rpc-check-replay
	$(BIN)/rpcbackends conformance --backend simulated --seeds 20

signals: $(READY)
	TESTS_SWEEP=all $(BIN)/pytest -n 2 tests/process
	TESTS_SWEEP=all $(BIN)/pytest tests/pools/test_workers.py -k ctrl_c

soak: $(READY)
	$(BIN)/python -m tests.soak.run

# SEED=1 does other things to the pools.
stress: $(READY)
	$(BIN)/python -m tests.pools.stress --seed $(or $(SEED),0) --rounds 300
	$(BIN)/python -m tests.pools.stress --seed $(or $(SEED),0) --rounds 40 --hosts

# The seeded comparisons of remote with local, of which `make test` runs the start.
differential: $(READY)
	TESTS_VALUES=20000 TESTS_MODELS=1000 TESTS_PROGRAMS=2000 TESTS_PLACING=all \
	$(BIN)/pytest tests/wire/test_generated_values.py tests/autograd/test_random_*.py tests/placing
