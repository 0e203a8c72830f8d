"""Builds torchferry against the installed torch, runs the device tests and the benchmark on a GPU, and writes a report.

It needs CMake, a C++20 compiler and pytest, and no network. With Ninja it builds all libraries at once. It prints the
figures, ends within ten minutes, and fails without a GPU.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
FIGURES = BUILD / "bench.json"  # of all workloads, for chart.py
SECONDS_IN_ALL = 570
SECONDS_KEPT_FOR_BENCHMARK = 250  # so that tests that hang do not cost the figures too

FIND_GPU = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU.")
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
if "no GPU" in names[0]:
    sys.exit(f"The device is a stand-in: {names[0]}.")
print(f"torch {torch.__version__}: {', '.join(names)}")
"""
RUN_BENCHMARK = """
import runpy, sys
from torchferry._tools.bench.command import WORKLOADS
sys.argv[1:2] = ["bench", *(name for name in WORKLOADS if str(name.startswith("loader")) == sys.argv[1])]
runpy.run_module("torchferry", run_name="__main__")
"""
PRINT_TABLE = """
import json, sys
from torchferry._tools.bench.table import table
print(table(json.load(open(sys.argv[1]))))
"""


@dataclass
class Step:
    name: str
    outcome: str
    seconds: float
    output: str


class Check:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._deadline = time.monotonic() + SECONDS_IN_ALL

    def run(self, name: str, command: Sequence[str | Path], *, keep: float = 0, stdout: Path | None = None) -> bool:
        """Run one step, for no longer than leaves `keep` seconds to the later ones, and return whether it passed."""
        print(f"{name}: ", end="", flush=True)
        start, log = time.monotonic(), BUILD / "step.log"
        search_path = os.pathsep.join(filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")]))
        with log.open("w") as output, stdout.open("w") if stdout else contextlib.nullcontext(output) as results:
            environment = {**os.environ, "PYTHONPATH": search_path}
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=results, stderr=output, start_new_session=True
            )
        try:
            outcome = "passed" if process.wait(max(0, self._deadline - keep - start)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        step = Step(name, outcome, time.monotonic() - start, log.read_text(errors="replace").rstrip())
        self.steps.append(step)
        print(f"{outcome} in {step.seconds:.0f} s", flush=True)
        if outcome != "passed":
            print(step.output[-4000:], flush=True)
        return outcome == "passed"

    def has_passed(self) -> bool:
        return all(step.outcome == "passed" for step in self.steps)


def find_program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def build(check: Check, cmake: str) -> bool:
    """Into a copy of the package, which leaves a development build in the source tree alone."""
    package = BUILD / "python" / "torchferry"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "python" / "torchferry", package, ignore=shutil.ignore_patterns("*.so", "_build.py"))
    settings = {"FERRY_PYTHON": "ON", "FERRY_PACKAGE_DIR": package, "Python_EXECUTABLE": sys.executable}
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    if ninja := find_program("ninja"):  # make would compile one library after another
        definitions += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    jobs = str(len(os.sched_getaffinity(0)))
    return check.run("Configure", [cmake, "-S", ROOT, "-B", BUILD / "cmake", *definitions]) and check.run(
        "Build", [cmake, "--build", BUILD / "cmake", "--parallel", jobs, "--target", "_C", "_sim"]
    )


def test_and_measure(check: Check, rehearse: bool) -> None:
    backend, bench_options = ("sim", ["--device=sim", "--quick"]) if rehearse else ("gpu", ["--device=cuda"])
    pytest = [sys.executable, "-m", "pytest", "tests/device", f"--backend={backend}", "-ra", "--tb=short"]
    check.run("Device tests", pytest, keep=SECONDS_KEPT_FOR_BENCHMARK)
    runs: list[dict[str, Any]] = []
    # Two runs, so that the slow peers of the loader workloads cannot cost the other figures.
    for name, loaders in (("Transfers", "False"), ("Loaders", "True")):
        figures = BUILD / f"{name.lower()}.json"
        check.run(name, [sys.executable, "-c", RUN_BENCHMARK, loaders, "--json", *bench_options], stdout=figures)
        with contextlib.suppress(ValueError):
            runs.insert(0, json.loads(figures.read_text()))
            FIGURES.write_text(json.dumps({**runs[0], "results": [each for run in runs for each in run["results"]]}))
            if check.run(f"Figures of {name.lower()}", [sys.executable, "-c", PRINT_TABLE, figures]):
                print(check.steps[-1].output, flush=True)


def report(check: Check, rehearse: bool) -> str:
    title = "Rehearsal of the GPU check on the simulator, with no GPU" if rehearse else "GPU check"
    summary = ["| Step | Outcome | Seconds |", "|---|---|---|"]
    summary += [f"| {step.name} | {step.outcome} | {step.seconds:.0f} |" for step in check.steps]
    parts = [f"# {title}: {'passed' if check.has_passed() else 'FAILED'}", "\n".join(summary)]
    parts += [f"## {step.name}\n\n```\n{step.output}\n```" for step in check.steps if step.output]
    if FIGURES.exists():
        parts.append(f"## Figures as JSON\n\n```json\n{FIGURES.read_text()}\n```")
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=BUILD / "report.md", help="by default %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="take the same steps on the simulator")
    options = parser.parse_args()
    cmake = find_program("cmake")
    if cmake is None:
        parser.error("cmake is not installed")
    BUILD.mkdir(parents=True, exist_ok=True)
    try:
        options.report.write_text("The GPU check has not finished.\n")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    FIGURES.unlink(missing_ok=True)
    check = Check()
    if (options.rehearse or check.run("Find a GPU", [sys.executable, "-c", FIND_GPU])) and build(check, cmake):
        test_and_measure(check, options.rehearse)
    options.report.write_text(report(check, options.rehearse))
    print(f"The report is in {options.report}")
    return 0 if check.has_passed() else 1


if __name__ == "__main__":
    sys.exit(main())
