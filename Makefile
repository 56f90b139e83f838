PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
PYTEST ?= -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo bench test test-oldest test-newest test-range lint docs example package-check

demo: .venv/.base
	$(BIN)/fusestep demo

bench: .venv/.base
	$(BIN)/fusestep bench

test: .venv/.dev
	$(BIN)/pytest $(PYTEST)

# The tests on the oldest and the newest torch. Each gets an environment of several GB in build/.
test-range: test-oldest test-newest
test-oldest: VERSIONS := torch==2.9.0 llvmlite==0.44.0
test-newest: VERSIONS := --upgrade torch llvmlite
test-oldest test-newest:
	$(PYTHON) -m venv build/$@
	build/$@/bin/pip install -q $(VERSIONS) -e '.[dev]'
	build/$@/bin/pip install -q --no-deps timm
	build/$@/bin/pytest $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# mkdocstrings formats signatures with the ruff that it finds on PATH.
docs: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build --strict

example: .venv/.dev
	$(BIN)/python examples/finetune.py $(ARGS)
	$(BIN)/python examples/memory.py $(ARGS)

package-check: .venv/.dev
	PYTHON=$(PYTHON) TORCH=$(TORCH) bash .ci/package-check

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

# timm comes without its dependencies, because torchvision would replace the pinned torch.
.venv/.dev: .venv/.base
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	$(BIN)/pip install -q --no-deps timm
	touch $@
