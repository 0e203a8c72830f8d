#!/usr/bin/env bash
# Usage: lint.sh BUILD_DIR. Runs every linter, with the project's environment first on PATH.
set -euo pipefail
build=$1

python tools/check_layers.py
ruff check .
ruff format --check .
mypy
MYPYPATH=python mypy --scripts-are-modules benchmarks/*.py cmake/*.py examples/*.py tools/*.py
git ls-files -co --exclude-standard '*.cpp' '*.h' | xargs clang-format --dry-run --Werror

# Each folder is one translation unit, so torch's headers are parsed once for it.
tidy=(clang-tidy --quiet --config-file=.clang-tidy --extra-arg=-Qunused-arguments)
find "$build" -name 'unity_*.cxx' -not -path '*/_deps/*' |
  xargs -P "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" -n 1 "${tidy[@]}" -p "$build"
headers=$(python -c 'import pathlib, importlib.util as u; print(pathlib.Path(u.find_spec("torch").origin).parent)')/include
"${tidy[@]}" examples/libtorch/train.cpp -- -std=c++20 -Iinclude -isystem "$headers" -isystem "$headers/torch/csrc/api/include"
