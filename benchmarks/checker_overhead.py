"""Host time of a script on sim with and without the race checker. Fails if the checker more than doubles it.

The script, by default the demo, runs in this process after a run to warm up, so that imports do not pad both sides.
"""

import argparse
import contextlib
import io
import os
import runpy
import statistics
import sys
import time
from pathlib import Path

from torchferry import sim

DEMO = Path(__file__).resolve().parents[1] / "examples" / "digits.py"
LARGEST_RATIO = 2.0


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("script", type=Path, nargs="?", default=DEMO)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The demo prefers a GPU.
    sys.argv = [str(options.script), *options.arguments]
    sim.enable()

    seconds(options.script, checked=False)
    if not sim.counters()["kernels"]:
        parser.error(f"{options.script} ran nothing on sim")
    rounds = [(*seconds(options.script, False), *seconds(options.script, True)) for _ in range(options.rounds)]
    plain, plain_cpu, checked, checked_cpu = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{options.script.name}, host time, median of {options.rounds} rounds")
    for label, off, on in (("elapsed", plain, checked), ("processor", plain_cpu, checked_cpu)):
        print(f"{label:>9}: plain sim {off:.3f} s, checked {on:.3f} s, ratio {on / off:.2f}")
    return int(checked > LARGEST_RATIO * plain)


if __name__ == "__main__":
    sys.exit(main())
