# Each target works alone on a machine that has Python 3.10+ and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
PADDLE ?= 3.3.1
OLDEST_PADDLE := 3.0.0
BUILD ?= build/cmake
GPU_VENV ?= .venv-gpu
GPU_BUILD ?= build/gpu-wheel

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check
CXX_SOURCES := $(shell find phi_kernels test benchmarks -name '*.h*' -o -name '*.cc' -o -name '*.cu*')
SUITES := $(patsubst test/suites/%.txt,build/suites/%,$(wildcard test/suites/*.txt))
BUILD_SOURCES := ops.yaml $(wildcard phi_kernels/format*/ops.yaml) CMakeLists.txt $(wildcard cmake/*.*) pyproject.toml python/paddle_ext.pth $(filter-out %.cu %.cuh,$(filter phi_kernels/%,$(CXX_SOURCES))) \
	$(shell find codegen -name '*.py' -o -path '*/templates/*')

BENCHMARKS := $(addprefix bench-,choice contrastive convergence memory network overlap probe projection scripts sharded traffic)

.PHONY: demo test lint format docs build wheel test-oldest test-install test-gpu-wheel \
	test-gpu-headers test-long test-nccl test-suites gpu clean bench bench-accuracy $(BENCHMARKS)

demo: build
	paddle-ext train $(ARGS)

# Threads that spin while they wait would take the cores from the other tests. A third worker uses
# the time in which ranks start or wait.
test: lint
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive pytest -n 3 --dist loadgroup $(ARGS)
	paddle-ext kpi

test-long: build $(VENV)/.dev
	OPENBLAS_NUM_THREADS=1 pytest -n 2 --dist loadgroup -m 'long and not nccl' $(ARGS)

test-nccl: build $(VENV)/.dev
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive pytest -m nccl test/collective $(ARGS)

lint: build $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	@clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.dev
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(CXX_SOURCES)

docs: build $(VENV)/.dev
	sphinx-build -W -q docs/zh build/docs

build: $(VENV)/.built

wheel: $(VENV)/.tools
	rm -rf dist
	python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist .

# The wheel, built against $(PADDLE), under the oldest Paddle that it supports. That Paddle's Fleet
# needs an older protobuf.
test-oldest: wheel
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet paddlepaddle==$(OLDEST_PADDLE) scikit-learn hypothesis \
		'protobuf<6' pyyaml pytest pytest-xdist dist/*.whl
	.venv-oldest/bin/pip install --quiet --force-reinstall --no-deps dist/*.whl
	.venv-oldest/bin/pytest -n 2 --dist loadgroup test/legacy_test \
		test/collective/test_automatic.py test/collective/test_sharding.py $(ARGS)

# Needs nvcc 13, but no GPU: the GPU kernels are only registered, and the tests run on the CPU.
test-gpu-wheel:
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet paddlepaddle-gpu==2.6.2 -r requirements-build.txt \
		hypothesis pytest pytest-xdist scikit-learn
	$(GPU_VENV)/bin/pip install --quiet --no-deps -r requirements-cuda-headers.txt \
		nvidia-cudnn-cu11==8.6.0.163
	PATH="$(abspath $(GPU_VENV))/bin:$$PATH" $(GPU_VENV)/bin/pip install --quiet --no-build-isolation \
		--config-settings=build-dir=$(GPU_BUILD) .
	$(GPU_VENV)/bin/paddle-ext doctor | grep 'registry, for cpu and gpu'
	$(GPU_VENV)/bin/pytest -n 2 test/legacy_test $(ARGS)
	CUDA_VISIBLE_DEVICES=0 $(GPU_VENV)/bin/paddle-ext train --epochs 1 --optimizer BinarySGD

# Compiles PHI's GPU layer against the headers of Paddle $(PADDLE). A CPU wheel can't load it.
test-gpu-headers: $(VENV)/.tools
	$(PIP) --no-deps --upgrade --target build/nvidia -r requirements-cuda-headers.txt nvidia-cudnn-cu13
	PADDLE_EXT_CUDA=ON cmake -G Ninja -B build/gpu-headers -DPython_EXECUTABLE="$(BIN)/python" \
		-DCMAKE_INCLUDE_PATH="$$(printf '%s;' "$(CURDIR)"/build/nvidia/nvidia/*/include)"
	cmake --build build/gpu-headers --target gpu_layer

# On a machine with a GPU, nvcc, PyTorch, CuPy and pytest. It needs no Paddle, and installs nothing.
gpu:
	$(PYTHON) -m pytest -m '' -k 'not (emulated or sanitizer)' test/gpu $(ARGS)
	$(PYTHON) -m benchmarks.gpu
	$(PYTHON) -m pytest -m '' -rs test/gpu/test_sanitizer.py

# Installs the last commit and a wheel into empty environments, and runs the demo from each.
test-install: wheel
	PYTHON=$(PYTHON) bash test/install.sh

# Trains with the real suites, each in an environment of its own. Needs root and Debian's bible-kjv
# and dataset-fashion-mnist.
test-suites: wheel $(SUITES:%=%/.installed) $(VENV)/.built $(VENV)/.dev
	for suite in $(SUITES); do \
		$$suite/bin/pip install --quiet --force-reinstall --no-deps dist/*.whl || exit; \
	done
	OPENBLAS_NUM_THREADS=1 pytest -s test/suites $(ARGS)

bench: build $(VENV)/.bench
	python -m benchmarks.step_time $(ARGS)

bench-accuracy: build $(VENV)/.bench
	python -m benchmarks.history_accuracy $(ARGS)

$(BENCHMARKS): bench-%: build $(VENV)/.bench
	python -u -m benchmarks.$* $(ARGS)

clean:
	rm -rf build dist .venv .venv-oldest .venv-gpu

$(VENV)/.tools: requirements-build.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) paddlepaddle==$(PADDLE) -r requirements-build.txt
	touch $@

$(VENV)/.built: $(VENV)/.tools $(BUILD_SOURCES)
	$(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD) --editable '.[demo]'
	touch $@

$(VENV)/.dev: $(VENV)/.tools requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	touch $@

$(VENV)/.bench: $(VENV)/.tools benchmarks/requirements.txt
	$(PIP) -r benchmarks/requirements.txt
	touch $@

build/suites/%/.installed: test/suites/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet paddlepaddle==$(PADDLE) -r $<
	$(if $(filter paddleclas,$*),$(@D)/bin/pip install --quiet --no-deps paddleclas==2.4.2)
	$(if $(filter paddleseg,$*),$(@D)/bin/pip install --quiet --no-deps paddleseg==2.8.0)
	touch $@
