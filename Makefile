PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: train test test-ray test-wine lint setup docs fingerprint proto

train: $(READY)
	$(BIN)/python -m pipeline +algo=coma

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# Ray asks cloud metadata addresses about itself, so it gets a network with nothing but loopback.
test-ray: $(READY)
	unshare --net --map-root-user $(BIN)/python -m pytest tests/training/test_cluster.py

test-wine: $(READY)
	tests/wine.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

# After a change to code that a fast path bypasses: turn the fast paths on again, and test them.
fingerprint: $(READY)
	$(BIN)/python -m pipeline.fast.switch
	$(BIN)/python -m pytest tests/fast

docs: $(READY)
	$(BIN)/python docs/make_settings.py

proto: $(READY)
	cd pipeline/envs/unity && ../../../$(BIN)/python -m grpc_tools.protoc -I. --descriptor_set_out=messages.desc messages.proto

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@
