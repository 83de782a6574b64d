PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
KERNEL_TESTS := not compile and not demo and not serving and not compat and not composition and not past_2
GPU_TOOLS := memcheck racecheck initcheck

.PHONY: demo test emulate differential lint bench sanitize sanitize-gpu $(GPU_TOOLS)

# make demo ARGS=path/to/u.data
demo: $(VENV)/.base
	$(BIN)/python -m opspack.demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -k "not emulat" $(ARGS)

# The rest of the tests, which run the CUDA sources on the CPU.
emulate: $(VENV)/.dev
	$(PYTEST) -k emulat $(ARGS)

# Every op against its reference on DRAWS seeds: `make differential ARGS="-m gpu"`. `make test` takes the first few.
DRAWS ?= 1000
differential: $(VENV)/.dev
	OPSPACK_DRAWS=$(DRAWS) OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal \
	  tests/differential -k "not emulated" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m pytest benchmarks -q --benchmark-quiet $(ARGS)

# The CPU kernels and the plan runner under AddressSanitizer and UndefinedBehaviorSanitizer. It needs g++.
sanitize: $(VENV)/.dev
	CXX="g++ -g -fsanitize=address,undefined -fno-sanitize-recover=all" OPSPACK_CACHE_DIR=$(VENV)/sanitized \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	$(BIN)/python -m pytest -q --capture=sys -m "not gpu" -k "(cpu or plans) and not emulat and $(KERNEL_TESTS)" $(ARGS)

# The CUDA kernels under compute-sanitizer. torch's caching allocator would hide overruns, and cuda-bindings finds the
# driver's functions by calls that may fail. The kernels with mangled names are torch's, which only initcheck must see.
# These tests launch every kernel, on good and bad input. The others spend many minutes in torch's own kernels.
GPU_TESTS ?= tests/differential tests/*/test_errors.py tests/*/test_lookup.py tests/tbe/test_bad_input.py \
  tests/tbe/test_variable_batch.py tests/tbe/test_plans.py tests/jagged/test_conversion.py tests/sparse/test_values.py \
  tests/quantized/test_update.py tests/quantized/test_codec.py tests/transfer/test_masked.py tests/dynamic/test_policy.py
sanitize-gpu: $(GPU_TOOLS)
$(GPU_TOOLS): $(VENV)/.dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ --target-processes all --report-api-errors no \
	  $(if $(filter initcheck,$@),,--kernel-name-exclude kns=_Z) --launch-timeout 600 --error-exitcode 1 \
	  $(BIN)/python -m pytest -q -m gpu -k "not graph and $(KERNEL_TESTS)" $(GPU_TESTS) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	sh tests/compat/install.sh $(BIN)/python
	touch $@ $(VENV)/.base
