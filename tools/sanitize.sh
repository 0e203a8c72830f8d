#!/usr/bin/env bash
# Usage: sanitize.sh BUILD_DIR SANITIZERS. Runs the C++ tests, built with -fsanitize=SANITIZERS.
set -euo pipefail
build=$1

# LibTorch and OpenMP are not instrumented, so the sanitizer cannot see how their threads synchronize.
export OMP_NUM_THREADS=1 UBSAN_OPTIONS="print_stacktrace=1"
# The race checker allocates in its handler for SIGSEGV, which interrupts only an access to pinned memory.
export TSAN_OPTIONS="halt_on_error=1 report_signal_unsafe=0 suppressions=$PWD/tools/tsan-suppressions.txt"
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DFERRY_TESTS=ON \
  -DFERRY_SANITIZE="$2" -DPython_EXECUTABLE="$(command -v python)"
cmake --build "$build"
# Older sanitizer run times cannot cope with the address randomization of newer kernels.
setarch -R ctest --test-dir "$build" --output-on-failure
