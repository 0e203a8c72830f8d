# The steps of .ci/run, on a CUDA and a CPU build of two torch releases. A free core takes the next step that is ready.
CUDA_TORCH := torch==2.14.1
CPU_TORCH := torch==2.13.0

# The checks of the contract from outside, if they lie beside the checkout.
ACCEPTANCE := pretrained cuda_check loader frameworks training same_results
ACCEPTANCE_ON_FAKECUDA := background ordering offload options
FAULTS := offload results engine frameworks checker loader

work := $(CURDIR)/.ci/work
shared := $(CURDIR)/../shared
step := $(CURDIR)/.ci/step
make := make PYTHON="$(work)/bare/bin/python"
# Only cuda-setup and cpu-wheel install torchferry, since other steps are using it afterwards.
installed := --assume-old test-build --assume-old frameworks-build --assume-old linters

# The long steps come first, so that the cores finish together.
cuda_suites := test-cpp test-python test-frameworks lint test-processes test-cuda test-device
all: cuda-setup cpu-wheel cpu-sanitize-address cpu-sanitize-thread cpu-test-races cpu-tests
all: $(cuda_suites:%=cuda-%) cuda-gpu-rehearsal

# What needs the machine to itself.
timed:

# With a build folder as its base, ccache serves the rehearsal's build from the first one.
cuda = env CCACHE_BASEDIR="$(or $(1),$(work)/cuda/cmake)" $(make) WORK="$(work)/cuda" TORCH=$(CUDA_TORCH)

cuda-setup:
	$(step) cuda-venv $(cuda) venv
	$(step) cuda-demo $(cuda) demo
	$(step) cuda-test-build $(cuda) frameworks-build linters

$(cuda_suites:%=cuda-%): cuda-%: cuda-setup
	$(step) $@ $(cuda) $(installed) $*

cuda-gpu-rehearsal: cuda-setup
	$(step) $@ $(call cuda,$(CURDIR)/build/gpu-check/cmake) $(installed) gpu-rehearsal

# The CPU build of torch gets the wheel that the install tests have built.
cpu := env $(if $(CPU_TORCH_INDEX),PIP_EXTRA_INDEX_URL="$(CPU_TORCH_INDEX)") $(make) WORK="$(work)/cpu" TORCH=$(CPU_TORCH)
cpu_python := env PYTHONDONTWRITEBYTECODE= "$(work)/cpu/venv/bin/python"

cpu-venv:
	$(step) $@ $(cpu) venv

cpu-wheel: cpu-venv
	rm -rf "$(work)/cpu/dist"
	$(step) cpu-test-install $(cpu) test-install
	$(step) cpu-uninstall $(cpu_python) -m pip uninstall --yes torchferry
	$(step) $@ $(cpu_python) -m pip install --no-compile "$$(echo "$(work)"/cpu/dist/*.whl)[test]"

cpu-sanitize-address cpu-sanitize-thread: cpu-%: cpu-venv
	$(step) $@ env CCACHE_DISABLE=1 $(cpu) $*

cpu-test-races: cpu-wheel
	$(step) $@ $(cpu) $(installed) test-races

# What test-races leaves out, except the integrations, the command line and the examples in the docs.
cpu-tests: cpu-wheel
	$(step) cpu-sim-and-bench $(cpu_python) -m pytest -q -m "(sim or tools) and not subprocess"
	$(step) cpu-test-processes $(cpu_python) -m pytest -q -m subprocess \
	  -k "not (test_checker_commands.py or test_docs.py or test_docstrings.py)"

ifneq ($(wildcard $(shared)/acceptance),)
outside := cd "$(shared)/acceptance" && PYTHONDONTWRITEBYTECODE=1 $(step)
python := "$(work)/cuda/venv/bin/python"
all: $(FAULTS:%=faults-%) $(ACCEPTANCE:%=acceptance-%) $(ACCEPTANCE_ON_FAKECUDA:%=acceptance-%) structure

$(FAULTS:%=faults-%): faults-%: cuda-setup
	$(outside) $@ ../faults/run $(python) ../faults/$*

$(ACCEPTANCE:%=acceptance-%): acceptance-%: cuda-setup
	$(outside) $@ $(python) -m harness $*

$(ACCEPTANCE_ON_FAKECUDA:%=acceptance-%): acceptance-%: cuda-setup
	$(outside) $@ ../fakecuda/run $(python) -m harness $*

structure: cuda-setup
	$(outside) structure-sim $(python) -m harness structure --device sim:1
	$(outside) structure-meta $(python) -m harness structure --device meta
	$(outside) structure-cuda ../fakecuda/run $(python) -m harness structure --device cuda:0

timed:
	$(outside) acceptance-card ../fakecuda/run $(python) -m harness card
endif
