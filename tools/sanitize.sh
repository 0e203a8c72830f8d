#!/usr/bin/env bash
# Usage: sanitize.sh WORK_DIR. Runs the C++ tests under ThreadSanitizer, and under AddressSanitizer with UBSan.
set -euo pipefail

# LibTorch and OpenMP are not instrumented, so the sanitizer cannot see how their threads synchronize.
export OMP_NUM_THREADS=1 UBSAN_OPTIONS="print_stacktrace=1"
# The race checker allocates in its handler for SIGSEGV, which interrupts only an access to pinned memory.
export TSAN_OPTIONS="halt_on_error=1 report_signal_unsafe=0"
for sanitizer in thread address,undefined; do
  build=$1/sanitize-${sanitizer%,*}
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DFERRY_TESTS=ON \
    -DFERRY_SANITIZE="$sanitizer" -DPython_EXECUTABLE="$(command -v python)"
  cmake --build "$build" --parallel "$(nproc)"
  # Older sanitizer run times cannot cope with the address randomization of newer kernels.
  setarch -R ctest --test-dir "$build" --output-on-failure
done
