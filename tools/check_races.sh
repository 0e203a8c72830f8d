#!/usr/bin/env bash
# Runs the engine's tests and the examples under the race checker, with the project's environment first on PATH.
set -euo pipefail

# Left out: the simulator's own tests, those that only start processes, which the checker does not follow, the
# benchmark's, and the integrations, which `make test-frameworks` checks.
python -m pytest -q --ferry-check -m "not (sim or subprocess or tools)"
python -m pytest -q --ferry-check tests/device --backend sim
python -m torchferry check examples/digits.py --epochs 1
python -m torchferry check examples/big_model.py --tokens 3
