PYTHON ?= python3
BIN := .venv/bin
# NVIDIA's wheels bring a compiler to a machine that has none.
TOOLKIT := $(if $(or $(JITCACHE_NVCC),$(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc)),,cuda13)
comma := ,
install = $(BIN)/python -m pip install --quiet --editable '.$(if $(strip $(1)),[$(subst $() ,$(comma),$(strip $(1)))])'
INPUTS := pyproject.toml jitcache/runtime/_fast.c $(wildcard jitcache/runtime/csrc/*.h)

.PHONY: demo test quick lint docs sanitize bench

demo: .venv/.base
	$(BIN)/python examples/saxpy.py

test: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(PYTEST_FLAGS)

# The main tests of each layer, for work in progress.
QUICK := core cache/manifest/test_variant.py cache/storage/test_format.py cache/storage/test_bundles.py \
	toolchain/cxx/test_brackets.py toolchain/test_backends.py toolchain/test_differential.py toolchain/test_options.py \
	toolchain/test_parsers.py toolchain/signatures/test_signatures.py building/test_artifact.py building/test_options.py \
	building/test_saved.py compat/test_samples.py compat/test_pickles.py runtime/launch/test_arguments.py \
	runtime/launch/test_function.py runtime/launch/test_rules.py runtime/memory/test_copies.py arrays/test_gpuarray.py \
	tuning/test_search.py tuning/test_feedback.py notebook/test_magic.py test_package.py test_public_api.py \
	test_troubleshooting.py

quick: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(addprefix tests/,$(QUICK)) $(PYTEST_FLAGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Sphinx reports a page's warnings only when it reads that page, so each build starts afresh.
docs: .venv/.docs
	rm -rf build/docs build/doctrees
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/docs

# This works on a copy, so that the checkout keeps its own extension. nvcc crashes under the preloaded sanitizer,
# so it runs behind a script. That leaves out one test, which counts processes.
sanitize: .venv/.test
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r jitcache tests pyproject.toml build/sanitize
	cd build/sanitize && rm -f jitcache/runtime/*.so && gcc -O1 -g -shared -fPIC -fno-omit-frame-pointer \
		-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all jitcache/runtime/_fast.c \
		-I"$$(../../$(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" -o jitcache/runtime/_fast.so
	printf '#!/bin/sh\nunset LD_PRELOAD\nexec "%s" "$$@"\n' "$$(cd tests && ../$(BIN)/python -c 'import support; print(support.NVCC)')" \
		> build/sanitize/nvcc && chmod +x build/sanitize/nvcc
	cd build/sanitize && PYTHONPATH="$$PWD" JITCACHE_NVCC="$$PWD/nvcc" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		../../$(BIN)/python -m pytest tests/runtime/launch tests/runtime/cuda/test_lifetimes.py \
			tests/modules/test_templates.py tests/modules/test_calls.py tests/host/test_compiled_path.py -k 'not long_long'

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

.venv/.docs: $(INPUTS) | $(BIN)/python
	$(call install,docs)
	touch $@

# The tests of TLS also run with the oldest redis-py that the redis extra allows.
.venv/.redis5: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --target .venv/redis5 redis==5.0.0
	touch $@

# The tests of tracing use these if they are there. They need no GPU, so the CPU builds will do.
.venv/.frameworks: .venv/.test
	$(BIN)/python -m pip install --quiet torch==2.13.0 jax ninja
	touch $@
