# Each target sets up what it needs in $(VENV), which uses the torch of $(PYTHON) if that has one.
PYTHON ?= python3
TORCH ?= torch>=2.10
WORK ?= build
VENV := $(abspath $(WORK))/venv
BUILD := $(abspath $(WORK))/cmake
# Most installed modules are never imported, so Python compiles and caches the others on first use.
ENV := PATH="$(VENV)/bin:$$PATH" PYTHONDONTWRITEBYTECODE=
PY := $(ENV) python
PIP := $(PY) -m pip install --quiet --no-compile
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir="$(BUILD)"
INSTALL_WITH_TESTS := $(INSTALL) --config-settings=cmake.define.FERRY_TESTS=ON
CHECK_CUDA := $(PY) -m torchferry check --cuda --devices 4

.PHONY: venv demo test test-build test-cpp test-python test-processes test-device test-races test-cuda frameworks-build \
  test-frameworks test-install linters lint sanitize sanitize-thread sanitize-address gpu-check gpu-rehearsal clean
# Targets install into one environment, so only the suites that `test` starts run side by side.
ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:
endif

venv: $(WORK)/venv/ready

$(WORK)/venv/ready:
	$(PYTHON) tools/make_venv.py "$(VENV)"
	$(PIP) --upgrade "pip>=24" scikit-build-core cmake ninja
	$(PIP) "$(TORCH)"
	touch "$@"

demo: venv
	@echo "Building torchferry. The first time takes a few minutes."
	$(INSTALL) ".[demo]"
	$(PY) examples/digits.py

test: test-build
	$(MAKE) --no-print-directory --jobs "$$(nproc)" --output-sync --assume-old test-build test-cpp test-python test-device

test-build: venv
	@echo "Building torchferry and its tests. The first time takes a few minutes."
	$(INSTALL_WITH_TESTS) ".[test]"

test-cpp: test-build
	$(ENV) ctest --test-dir "$(BUILD)" --output-on-failure

test-python: test-build
	$(PY) -m pytest -q -m "not subprocess"

test-processes: test-build
	$(PY) -m pytest -q -m subprocess

# The contract on sim. If torch is a CUDA build, also on cuda under the checker, with the tests of --cuda itself.
test-device: test-build
	$(PY) -m pytest -q tests/device --backend sim
	if $(PY) -c 'import sys, torch; sys.exit(torch.version.cuda is None)'; then \
	  $(CHECK_CUDA) -m pytest -q tests/device --backend standin && \
	  $(CHECK_CUDA) -m pytest -q -m "cuda or race_corpus"; fi

# The engine's tests and the examples under the race checker.
test-races: test-build
	$(ENV) tools/check_races.sh

# The offload and integration tests and the examples on cuda, under the checker. It needs a CUDA build of torch.
test-cuda: test-build
	$(CHECK_CUDA) -m pytest -q -m "offload or integrations"
	$(CHECK_CUDA) examples/digits.py --epochs 1
	$(CHECK_CUDA) examples/big_model.py --tokens 3

frameworks-build: venv
	$(INSTALL_WITH_TESTS) ".[test,frameworks]"

# The suites of heavy libraries: accelerate and Lightning under the race checker, then Trainer, PyG and others.
test-frameworks: frameworks-build
	$(PY) -m pytest -q --ferry-check -m integrations
	$(PY) -m pytest -q -m frameworks
	$(PY) examples/finetune.py --steps 2

# A wheel, an sdist, a git URL and the CMake package, each installed afresh and used outside the checkout.
test-install: venv
	$(PIP) build pytest pytest-timeout
	$(PY) -m pytest -q tests/install --wheel-dir "$(abspath $(WORK))/dist"

linters: venv
	$(PIP) "clang-format==23.*" "clang-tidy==23.*" "mypy==2.5.*" "ruff==0.17.*" matplotlib

lint: test-build linters
	$(ENV) tools/lint.sh "$(BUILD)"

sanitize: sanitize-thread sanitize-address

sanitize-thread: venv
	$(ENV) tools/sanitize.sh "$(WORK)/$@" thread

sanitize-address: venv
	$(ENV) tools/sanitize.sh "$(WORK)/$@" address,undefined

# Offline, and so without $(VENV).
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(OPTIONS)

# The same steps without a GPU, so that they cannot rot.
gpu-rehearsal: test-build
	$(PY) benchmarks/gpu_check.py --rehearse

clean:
	rm -rf "$(WORK)"
