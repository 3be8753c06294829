PYTHON ?= python3
BIN := .venv/bin
# NVIDIA's wheels bring a compiler to a machine that has none.
TOOLKIT := $(if $(or $(JITCACHE_NVCC),$(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc)),,cuda13)
comma := ,
install = $(BIN)/python -m pip install --quiet --editable '.$(if $(strip $(1)),[$(subst $() ,$(comma),$(strip $(1)))])'
INPUTS := pyproject.toml jitcache/runtime/_fast.c $(wildcard jitcache/runtime/csrc/*.h)

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/python examples/saxpy.py

test: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(PYTEST_FLAGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.test
	$(BIN)/python benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: $(INPUTS) | $(BIN)/python
	$(call install,$(TOOLKIT))
	touch $@

.venv/.test: $(INPUTS) | $(BIN)/python
	$(call install,test $(TOOLKIT))
	touch $@

.venv/.lint: .venv/.test
	$(call install,test lint $(TOOLKIT))
	touch $@
