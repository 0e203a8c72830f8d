#!/usr/bin/env bash
# Usage: test_wheel.sh DIST WORK MINOR. Tests the latest wheel in DIST for this Python with the last release of that
# minor of torch, in the new environment WORK/test-MINOR. release.py has built the wheel in WORK. It needs uv on PATH.
set -euo pipefail
dist=$1 work=$2 folder=$2/test-$3 torch="torch==$3.*"

tag=$(python -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
wheel=$(ls -t "$dist"/torchferry-*-"$tag"-manylinux*.whl | head -n 1)
uv venv --quiet --clear --python "$(command -v python)" "$folder"
uv pip install --quiet --python "$folder" --only-binary=:all: "$torch" "${wheel}[test]" pyelftools

# From here on there is no compiler, and libstdc++ is the oldest that the wheel's tag allows.
export PATH=$folder/bin LD_LIBRARY_PATH=$work/compiler/old-runtime/lib
[ -e "$LD_LIBRARY_PATH/libstdc++.so.6" ]
unset CC CXX PYTHONPATH PYTHONDONTWRITEBYTECODE
python -m pytest -q tests/install/test_wheel.py
python -m pytest -q tests/device --backend sim
if python -c 'import sys, torch; sys.exit(torch.version.cuda is None)'; then
  python -m torchferry check --cuda --devices 4 -m pytest -q tests/device --backend standin
fi
