# The steps of .ci/run, on CUDA and CPU builds of several torch releases. A free core takes the next step that is ready.
CUDA_TORCH := $(shell grep '^torch==' .ci/requirements.txt)
CPU_TORCH := torch==2.13.0
OLDEST_TORCH := torch==2.10.0
# The minors on whose last CUDA release the wheel of `make wheel` is tested. It is built against their first.
WHEEL_MINORS := 2.14 2.16

# The checks of the contract from outside, if they lie beside the checkout.
ACCEPTANCE := pretrained cuda_check same_results blocks experts diagnosis
ACCEPTANCE_ON_FAKECUDA := background ordering offload options
ACCEPTANCE_OF_WHEEL := loader training
FAULTS := offload results weights engine frameworks checker loader budgets diagnosis

work := $(CURDIR)/.ci/work
shared := $(CURDIR)/../shared
step := $(CURDIR)/.ci/step
make := make PYTHON="$(work)/bare/bin/python"
# Only cuda-setup and cpu-setup install torchferry, since other steps are using it afterwards.
installed := --assume-old test-build --assume-old frameworks-build --assume-old linters

# The long steps come first, so that the cores finish together.
cuda_suites := test test-frameworks lint test-processes test-cuda
all: cuda-setup cpu-setup cpu-sanitize-address cpu-sanitize-thread cpu-test-races cpu-tests
all: $(cuda_suites:%=cuda-%) cuda-gpu-rehearsal $(WHEEL_MINORS:%=wheel-%) lint-workflows docs
.PHONY: docs

# The oldest releases and each way to install. These are a run of their own, to keep the main one under 50 minutes.
compatibility: oldest-torch cpu-test-install oldest

# What needs the machine to itself.
timed:

# With a build folder as its base, ccache serves the rehearsal's build from the first one.
cuda = env CCACHE_BASEDIR="$(or $(1),$(work)/cuda/cmake)" PIP_CONSTRAINT=.ci/requirements.txt \
  $(make) WORK="$(work)/cuda" TORCH=$(CUDA_TORCH)

cuda-setup:
	$(step) cuda-venv $(cuda) venv
	$(step) cuda-demo $(cuda) demo
	$(step) cuda-test-build $(cuda) frameworks-build linters

$(cuda_suites:%=cuda-%): cuda-%: cuda-setup
	$(step) $@ $(cuda) $(installed) $*

cuda-gpu-rehearsal: cuda-setup
	$(step) $@ $(call cuda,$(CURDIR)/build/gpu-check/cmake) $(installed) gpu-rehearsal

# Its environment is large, and no other step needs it.
oldest-torch:
	$(step) $@ $(make) WORK="$(work)/$@" TORCH=$(OLDEST_TORCH) test-cpp
	$(step) $@-device env PYTHONDONTWRITEBYTECODE= "$(work)/$@/venv/bin/python" -m pytest -q tests/device --backend sim
	rm -rf "$(work)/$@"

docs lint-workflows:
	$(step) $@ $(make) WORK="$(work)" $@

release := $(make) WORK="$(work)" DIST="$(work)/dist"
wheel = $$(echo "$(work)"/dist/*.whl)

wheel:
	rm -rf "$(work)/dist"
	$(step) $@ $(release) wheel

$(WHEEL_MINORS:%=wheel-%): wheel-%: wheel
	$(step) $@ $(release) test-wheel-$*

# The CPU build of torch gets that wheel too, although it was built against a CUDA build.
cpu_index := $(if $(CPU_TORCH_INDEX),PIP_EXTRA_INDEX_URL="$(CPU_TORCH_INDEX)")
cpu := env $(cpu_index) $(make) WORK="$(work)/cpu" TORCH=$(CPU_TORCH)
cpu_python := env PYTHONDONTWRITEBYTECODE= "$(work)/cpu/venv/bin/python"

cpu-venv:
	$(step) $@ $(cpu) venv install-testers

cpu-setup: wheel cpu-venv
	$(step) cpu-uninstall $(cpu_python) -m pip uninstall --yes torchferry
	$(step) $@ $(cpu_python) -m pip install --no-compile "$(wheel)[test]"

cpu-test-install: cpu-setup
	$(step) $@ $(cpu) --assume-old install-testers test-install

oldest: cpu-setup
	$(step) $@ $(cpu) $(installed) test-oldest

cpu-sanitize-address cpu-sanitize-thread: cpu-%: cpu-venv
	$(step) $@ env CCACHE_DISABLE=1 $(cpu) $*

cpu-test-races: cpu-setup
	$(step) $@ $(cpu) $(installed) test-races

# What test-races leaves out, except the integrations and the tests in other processes.
cpu-tests: cpu-setup
	$(step) cpu-sim-and-bench $(cpu_python) -m pytest -q -m "(sim or tools) and not subprocess"

ifneq ($(wildcard $(shared)/acceptance),)
outside := cd "$(shared)/acceptance" && PYTHONDONTWRITEBYTECODE=1 $(step)
python := "$(work)/cuda/venv/bin/python"
all: $(FAULTS:%=faults-%) $(ACCEPTANCE:%=acceptance-%) $(ACCEPTANCE_ON_FAKECUDA:%=acceptance-%) structure

$(FAULTS:%=faults-%): faults-%: cuda-setup
	$(outside) $@ ../faults/run $(python) ../faults/$*

# This script has half a second to make a layer on `meta` and be refused. Torch 2.16 spends that long importing sympy
# for the layer, so the script runs on 2.14. The rest of its folder runs on the newest torch.
long_shape := checkpoint_long_shape_quadratic.py
all: faults-checkpoints faults-long-shape

faults-checkpoints: cuda-setup
	rm -rf "$(work)/checkpoints" && cp -r --no-preserve=mode "$(shared)/faults/checkpoints" "$(work)"
	rm "$(work)/checkpoints/$(long_shape)"
	$(outside) $@ ../faults/run $(python) "$(work)/checkpoints"

faults-long-shape: wheel-2.14
	$(outside) $@ "$(work)/release/test-2.14/bin/python" ../faults/checkpoints/$(long_shape)

$(ACCEPTANCE:%=acceptance-%): acceptance-%: cuda-setup
	$(outside) $@ $(python) -m harness $*

$(ACCEPTANCE_ON_FAKECUDA:%=acceptance-%): acceptance-%: cuda-setup
	$(outside) $@ ../fakecuda/run $(python) -m harness $*

# With nothing on PATH but the environment, there is no compiler.
all: $(WHEEL_MINORS:%=acceptance-wheel-%)
$(WHEEL_MINORS:%=acceptance-wheel-%): acceptance-wheel-%: wheel-%
	for name in $(ACCEPTANCE_OF_WHEEL); do \
	  $(outside) $@-$$name env -u CXX PATH="$(work)/release/test-$*/bin" python -m harness $$name || exit; done

# PyG does not import under the newest torch.
all: acceptance-frameworks
acceptance-frameworks: acceptance-wheel-2.14
	$(step) $@-setup "$(work)/release/tools/bin/uv" pip install --python "$(work)/release/test-2.14" tensordict torch-geometric
	$(outside) $@ "$(work)/release/test-2.14/bin/python" -m harness frameworks

structure: cuda-setup
	$(outside) structure-sim $(python) -m harness structure --device sim:1
	$(outside) structure-meta $(python) -m harness structure --device meta
	$(outside) structure-cuda ../fakecuda/run $(python) -m harness structure --device cuda:0

timed:
	$(outside) acceptance-card ../fakecuda/run $(python) -m harness card
endif
