PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
ISOLATED := unshare --net --map-root-user

.PHONY: train test test-all test-slow test-ray test-wine test-lowest test-newest lint setup docs proto

train: $(READY)
	$(BIN)/python -m pipeline +algo=coma

test: $(READY)
	$(PYTEST) -m "not slow"

test-all: test test-slow test-ray

test-slow: $(READY)
	$(PYTEST) -m slow

# Ray asks cloud metadata addresses about itself, so it gets a network with nothing but loopback.
test-ray: $(READY)
	if $(ISOLATED) ip link set lo up; then $(ISOLATED) $(BIN)/python -m pytest tests/training/test_cluster.py; \
	else echo "Skipped the tests of Ray, since no network namespace can be made here."; fi

test-wine: $(READY)
	tests/wine.sh

# The quick tests at the two ends of what pyproject.toml allows, each in an environment of its own.
test-lowest test-newest: test-%:
	$(PYTHON) -m venv --clear .venv-$*
	$(if $(filter lowest,$*),$(PYTHON) tests/lowest_versions.py,echo) > .venv-$*/constraints.txt
	.venv-$*/bin/python -m pip install -c .venv-$*/constraints.txt -e ".[dev]"
	$(subst $(BIN),.venv-$*/bin,$(PYTEST)) -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

docs: $(READY)
	$(BIN)/python docs/make_settings.py
	$(BIN)/python docs/make_api.py

proto: $(READY)
	cd pipeline/envs/unity && ../../../$(BIN)/python -m grpc_tools.protoc -I. --descriptor_set_out=messages.desc messages.proto

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@
