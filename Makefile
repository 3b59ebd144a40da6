PYTHON ?= python3
# The torch to develop against; any from 2.13 on will do.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
READY := $(VENV)/.installed
export PATH := $(BIN):$(PATH)

.PHONY: install conformance test lint proto mutants signals soak

install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[test,dev,plot,prometheus,tensorboard,s3]'
	touch $@

conformance: $(READY)
	$(BIN)/rpcbackends conformance

test: $(READY)
	$(BIN)/pytest -n 2
	$(BIN)/python -m tests.compat.torch_suite

lint: $(READY)
	$(BIN)/pre-commit run --all-files

# The oldest supported generator needs its own protobuf, and PYTHON=python3.11 or 3.12.
proto:
	$(PYTHON) -m venv $(VENV)/protoc
	$(VENV)/protoc/bin/python -m pip install --quiet --only-binary :all: 'grpcio-tools==1.62.*' 'setuptools<80'
	$(VENV)/protoc/bin/python scripts/generate_proto.py

mutants: $(READY)
	$(BIN)/python tests/mutants/run.py

signals: $(READY)
	RPCBACKENDS_TEST_SWEEP=all $(BIN)/pytest -n 2 tests/signals

soak: $(READY)
	$(BIN)/python -m tests.soak.run
