"""Host time of a script on plain sim, under the checker, and under `check --cuda` if torch is a CUDA build.

It fails if the checker more than doubles the time on plain sim, or if `check --cuda` more than triples it. Each side
runs the script, by default the demo, once to warm up, so that imports do not pad the times.
"""

import argparse
import contextlib
import io
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from torchferry import sim
from torchferry.sim import _cuda

DEMO = Path(__file__).resolve().parents[1] / "examples" / "digits.py"
LARGEST_RATIOS = {"checked": 2.0, "check --cuda": 3.0}


def seconds(script: Path, checked: bool) -> tuple[float, float]:
    """Elapsed and processor time. The second says more on a busy machine."""
    start, processor_start = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), sim.check() if checked else contextlib.nullcontext():
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
    return time.perf_counter() - start, time.process_time() - processor_start


def on_cuda() -> list[tuple[float, float]]:
    """Runs this benchmark again under `check --cuda`, where it prints its rounds."""
    command = [sys.executable, "-m", "torchferry", "check", "--cuda", __file__, *sys.argv[1:]]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    return list(json.loads(finished.stdout))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("script", type=Path, nargs="?", default=DEMO)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    cuda_rounds = on_cuda() if torch.version.cuda and not _cuda.is_active() else []
    sys.argv = [str(options.script), *options.arguments]
    if _cuda.is_active():
        print(json.dumps([seconds(options.script, checked=False) for _ in range(1 + options.rounds)][1:]))
        return 0

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The demo prefers a GPU.
    sim.enable()
    seconds(options.script, checked=False)
    if not sim.counters()["kernels"]:
        parser.error(f"{options.script} ran nothing on sim")
    pairs = [(seconds(options.script, False), seconds(options.script, True)) for _ in range(options.rounds)]
    sides = {
        "plain sim": [pair[0] for pair in pairs],
        "checked": [pair[1] for pair in pairs],
        "check --cuda": cuda_rounds,
    }
    medians = {
        name: [statistics.median(times) for times in zip(*rounds, strict=True)]
        for name, rounds in sides.items()
        if rounds
    }
    print(f"{options.script.name}, host time, median of {options.rounds} rounds")
    ratios = {name: elapsed / medians["plain sim"][0] for name, (elapsed, _) in medians.items()}
    for name, (elapsed, processor) in medians.items():
        print(f"{name:>12}: elapsed {elapsed:.3f} s, ratio {ratios[name]:.2f}; processor {processor:.3f} s")
    return int(any(ratios.get(name, 0) > largest for name, largest in LARGEST_RATIOS.items()))


if __name__ == "__main__":
    sys.exit(main())
