PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: demo bench test lint docs example package-check

demo: .venv/.base
	$(BIN)/fusestep demo

bench: .venv/.base
	$(BIN)/fusestep bench

test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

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
