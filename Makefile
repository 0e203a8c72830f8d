# Each target sets up what it needs in $(VENV), which uses the torch of $(PYTHON) if that has one.
PYTHON ?= python3
TORCH ?= torch>=2.10
WORK ?= build
# The minor releases of torch that `wheel` and `sdist-and-cmake` build for, and where they write.
TORCH_MINORS ?= 2.13 2.14 2.16
DIST ?= dist
VENV := $(abspath $(WORK))/venv
BUILD := $(abspath $(WORK))/cmake
# Most installed modules are never imported, so Python compiles and caches the others on first use.
ENV := PATH="$(VENV)/bin:$$PATH" PYTHONDONTWRITEBYTECODE=
PY := $(ENV) python
PIP := $(PY) -m pip install --quiet --no-compile
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir="$(BUILD)"
INSTALL_WITH_TESTS := $(INSTALL) --config-settings=cmake.define.FERRY_TESTS=ON
CHECK_CUDA := $(PY) -m torchferry check --cuda --devices 4
OLDEST := $(abspath $(WORK))/oldest
OLDEST_PY := PYTHONDONTWRITEBYTECODE= "$(OLDEST)/bin/python"
# The packages of the extra `frameworks`. Asking pip for the extra itself would build torchferry again.
FRAMEWORKS = $(shell sed -n 's/^frameworks = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
RELEASE := $(abspath $(WORK))/release
RELEASE_ENV := PATH="$(RELEASE)/tools/bin:$$PATH"
BUILD_RELEASE := $(RELEASE_ENV) python tools/release.py --work "$(RELEASE)" --dist "$(DIST)"

.PHONY: venv demo test test-build test-cpp test-python test-processes test-device test-races test-cuda frameworks-build \
  test-frameworks test-install linters lint sanitize sanitize-thread sanitize-address gpu-check gpu-rehearsal clean \
  release-tools wheel sdist-and-cmake lint-workflows install-testers test-oldest docs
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

# The same suites on the oldest releases, which are installed in an environment on top of $(VENV). The newer
# ones beneath announce pytest plugins that these lack.
test-oldest: test-build
	$(PY) tools/make_venv.py "$(OLDEST)"
	$(OLDEST_PY) -m pip install --quiet --no-compile --requirement tests/oldest-releases.txt $(FRAMEWORKS)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(OLDEST_PY) -m pytest -q -p pytest_timeout -p torchferry_pytest -m "integrations or frameworks"

install-testers: venv
	$(PIP) build pytest pytest-timeout uv

# A source build by pip and by uv, an sdist, a git URL and the CMake package, each installed afresh and used outside the checkout.
test-install: install-testers
	$(PY) -m pytest -q tests/install/test_packages.py

# An environment without torch, made afresh because $(PYTHON) decides which Python the wheel is for.
release-tools:
	$(PYTHON) -m venv --clear "$(RELEASE)/tools"
	$(RELEASE_ENV) python -m pip install --quiet --no-compile auditwheel build cmake ninja patchelf scikit-build-core uv wheel

wheel: release-tools
	$(BUILD_RELEASE) wheel $(TORCH_MINORS)

# All that a release has besides its wheels: the sdist, and a CMake package per minor.
sdist-and-cmake: release-tools
	$(RELEASE_ENV) python -m build --sdist --no-isolation --outdir "$(DIST)"
	$(BUILD_RELEASE) cmake-packages $(TORCH_MINORS)

# `make test-wheel-2.14` tests the wheel in $(DIST) with that minor's last release, where no compiler is in sight.
test-wheel-%:
	$(RELEASE_ENV) tools/test_wheel.sh "$(DIST)" "$(RELEASE)" $*

DOCS := $(abspath $(WORK))/docs
# The pages, and all that they link to.
DOCS_FILES := README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples .ci/steps.mk .github/workflows \
  tests/oldest-releases.txt tests/python/sim/race_corpus.py

docs:
	$(PYTHON) -m venv "$(DOCS)/tools"
	"$(DOCS)/tools/bin/python" -m pip install --quiet "mkdocs==1.6.*" "mkdocs-material==9.*" mkdocstrings-python ruff
	rm -rf "$(DOCS)/source" && mkdir "$(DOCS)/source" && cp -r --parents $(DOCS_FILES) "$(DOCS)/source"
	PATH="$(DOCS)/tools/bin:$$PATH" DOCS_SOURCE="$(DOCS)/source" NO_MKDOCS_2_WARNING=1 \
	  mkdocs build --strict --site-dir "$(abspath $(WORK))/site"
	@echo "Open $(WORK)/site/index.html"

linters: venv
	$(PIP) "clang-format==23.*" "clang-tidy==23.*" "mypy==2.5.*" "ruff==0.17.*" matplotlib

lint: test-build linters
	$(ENV) tools/lint.sh "$(BUILD)"

lint-workflows:
	micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(abspath $(WORK))/actionlint" \
	  actionlint shellcheck
	PATH="$(abspath $(WORK))/actionlint/bin:$$PATH" actionlint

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
