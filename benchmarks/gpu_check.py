"""Builds torchferry against the installed torch, runs the device tests and the benchmark on a GPU, and writes a report.

It needs CMake, a C++20 compiler, pytest, transformers, accelerate and Pillow, and no network. With Ninja it builds all
libraries at once. The most valuable steps come first, and the report is kept up to date while they run. It ends within
ten minutes, and --resume then takes the steps that are left. It succeeds only once every step has passed.
"""

import argparse
import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpu_report import FAILED, PASSED, UNFINISHED, Outcome, Record, judge_figures, judge_profile, judge_tests

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
SECONDS_IN_ALL = 560
SECONDS_PER_STEP = 360  # so that one which hangs does not cost all the others
SECONDS_TO_START = 45  # with less than this left, a step waits for --resume
SECONDS_TO_STOP = 10

FIND_GPU = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU.")
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
if "no GPU" in names[0]:
    sys.exit(f"The device is a stand-in: {names[0]}.")
print(f"torch {torch.__version__}: {', '.join(names)}")
"""
HAS_CUDA_BUILD = "import sys, torch; sys.exit(torch.version.cuda is None)"


@dataclass(frozen=True)
class Tests:
    arguments: Sequence[str]
    allocator: str = ""
    """The settings of torch's allocator, if they are not its default."""


@dataclass(frozen=True)
class Figures:
    workloads: Sequence[str]


@dataclass(frozen=True)
class Profile:
    script: str


def device_tests(*names: str) -> list[str]:
    return [f"tests/device/test_{name}.py" for name in names]


# The tests in which one stream frees memory that another still uses.
REUSING_MEMORY = [
    *device_tests("allocators", "upload", "async", "prefetch", "sink", "offloading", "training"),
    "tests/device/test_activations.py::test_gradients_are_right_and_the_host_does_not_wait",
    *("-m", "not counts_memory"),
]
BATCHES = ["tokens", "detection", "features", "images", "images-pinned", "images-bf16", "state-dict", "one"]
STEPS: dict[str, Tests | Figures | Profile] = {
    "Device tests": Tests(["tests/device", "--ignore", *device_tests("kernels")]),
    "Profile": Profile("examples/scenes.py"),
    "End to end": Figures(["resnet", "generate", "lora"]),
    "Experts": Figures(["experts"]),
    "Kernels in offloaded blocks": Tests(device_tests("kernels")),
    "Transfers": Figures(["prefetch", "offload", *BATCHES]),
    "Expandable segments": Tests(REUSING_MEMORY, "expandable_segments:True"),
    "cudaMallocAsync": Tests(REUSING_MEMORY, "backend:cudaMallocAsync"),
    "Loaders": Figures([f"loader-{name}" for name in ("images", "tokens", "jpeg", "detection", "features")]),
    "Image job and cost of a profile": Figures(["image-job", "profile"]),
    "Training and disk": Figures(["training", "activations", "disk"]),
}


@dataclass(frozen=True)
class Backend:
    title: str
    name: str
    device: str
    python: Sequence[str | Path] = (sys.executable,)
    excuses: set[str] = field(default_factory=set)
    """The reasons for which a test may be skipped."""


GPU = Backend("GPU check", "gpu", "cuda", excuses={"needs two devices"})
SIM = Backend("Rehearsal of the GPU check on the simulator, with no GPU", "sim", "sim", excuses={"needs cuda"})
STANDIN = Backend(
    "Rehearsal of the GPU check on the stand-in runtime, with no GPU",
    "standin",
    "cuda",
    (sys.executable, ROOT / "benchmarks" / "standin.py"),
)


def source_digest() -> str:
    digest = hashlib.sha256()
    for folder in ("include", "src", "python", "tests/device"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".h", ".cpp", ".py"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts it first, which has pytest print the failures so far. Its workers end with it."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(SECONDS_TO_STOP)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Check:
    def __init__(self, record: Record, report: Path, seconds: float) -> None:
        self.record, self.save = record, partial(record.write, report, record.folder.parent / "bench.json")
        self.deadline, self.source = time.monotonic() + seconds, source_digest()

    def run(
        self,
        step: str,
        command: Sequence[str | Path],
        judge: Callable[[], tuple[bool, str]] = lambda: (True, ""),
        settings: dict[str, str] | None = None,
        limit: float = float("inf"),
    ) -> bool:
        """Returns whether the step has passed. It fails after `limit` seconds, and is unfinished at the deadline."""
        print(f"{step}: ", end="", flush=True)
        self.record.forget(step)
        search_path = os.pathsep.join(filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        start, status = time.monotonic(), None
        with self.record.file(step, ".log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment | (settings or {}), stdout=log, stderr=log, start_new_session=True
            )
        try:
            while status is None and time.monotonic() < min(self.deadline, start + limit):
                self.save()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(2)
        finally:
            stop(process)

        if status is None:
            verdict, note = FAILED if start + limit < self.deadline else UNFINISHED, "out of time"
        else:
            try:
                has_shown_enough, note = judge()
            except OSError:
                has_shown_enough, note = False, "it left no results"
            verdict = PASSED if status == 0 and has_shown_enough else FAILED
        self.record.outcomes[step] = Outcome(verdict, time.monotonic() - start, self.source, note)
        self.save()
        print(f"{verdict} in {time.monotonic() - start:.0f} s", flush=True)
        if verdict != PASSED or self.record.file(step, ".json").exists():
            print(self.record.output(step)[0 if verdict == PASSED else -4000 :], flush=True)
        return verdict == PASSED


def find_program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def build(check: Check, cmake: str) -> bool:
    """Into a copy of the package, which leaves a development build in the source tree alone."""
    package = BUILD / "python" / "torchferry"
    for stale in list(package.rglob("*.py")):  # the libraries stay, so that a second command links nothing
        stale.unlink()
    ignored = shutil.ignore_patterns("*.so", "_build.py")
    shutil.copytree(ROOT / "python" / "torchferry", package, ignore=ignored, dirs_exist_ok=True)
    settings = {"FERRY_PYTHON": "ON", "FERRY_PACKAGE_DIR": package, "Python_EXECUTABLE": sys.executable}
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    if ninja := find_program("ninja"):  # make would compile one library after another
        definitions += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
    jobs = str(len(os.sched_getaffinity(0)))
    return check.run("Configure", [cmake, "-S", ROOT, "-B", BUILD / "cmake", *definitions]) and check.run(
        "Build", [cmake, "--build", BUILD / "cmake", "--parallel", jobs, "--target", "_C", "_sim", "ferry_cuda"]
    )


def take(check: Check, name: str, backend: Backend) -> None:
    step = STEPS[name]
    if isinstance(step, Figures):
        figures = check.record.file(name, ".json")
        options = [f"--device={backend.device}", f"--save={figures}", *([] if backend is GPU else ["--quick"])]
        command = [*backend.python, "-m", "torchferry", "bench", *step.workloads, *options]
        check.run(name, command, partial(judge_figures, figures), limit=SECONDS_PER_STEP)
    elif isinstance(step, Profile):
        profile = check.record.file(name, ".profile")
        command = [*backend.python, "-m", "torchferry", "profile", f"--json={profile}", step.script]
        check.run(name, command, partial(judge_profile, profile), limit=SECONDS_PER_STEP)
    else:
        junit = check.record.file(name, ".xml")
        options = [f"--backend={backend.name}", f"--junitxml={junit}", "-ra", "--tb=short"]
        command = [*backend.python, "-m", "pytest", *step.arguments, *options]
        settings = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), step.allocator)
        check.run(name, command, partial(judge_tests, junit, backend.excuses), settings, SECONDS_PER_STEP)


def take_those_left(check: Check, steps: list[str], backend: Backend) -> None:
    """Steps that have failed before come last, or they could keep the others from ever running."""
    verdicts = {name: check.record.outcomes[name].verdict for name in steps}
    for name in [name for wanted in (UNFINISHED, FAILED) for name in steps if verdicts[name] == wanted]:
        if check.deadline - time.monotonic() >= SECONDS_TO_START:
            take(check, name, backend)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=BUILD / "report.md", help="by default %(default)s")
    parser.add_argument("--resume", action="store_true", help="take only the steps that have not passed yet")
    parser.add_argument("--seconds", type=float, help=f"when to stop; by default {SECONDS_IN_ALL}, on a GPU")
    parser.add_argument("--rehearse", action="store_true", help="take the steps that need no GPU, at toy sizes")
    options = parser.parse_args()
    cmake = find_program("cmake")
    if cmake is None:
        parser.error("cmake is not installed")

    backend, steps, preparations = GPU, list(STEPS), ["Find a GPU", "Configure", "Build"]
    if options.rehearse:
        backend = STANDIN if subprocess.call([sys.executable, "-c", HAS_CUDA_BUILD]) == 0 else SIM
        steps = [name for name, step in STEPS.items() if not (isinstance(step, Tests) and step.allocator)]
        preparations.remove("Find a GPU")
    record = Record(BUILD / "steps", backend.title, [*preparations, *steps], resume=options.resume)
    check = Check(record, options.report, options.seconds or (float("inf") if options.rehearse else SECONDS_IN_ALL))
    try:
        check.save()
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    if (options.rehearse or check.run("Find a GPU", [sys.executable, "-c", FIND_GPU])) and build(check, cmake):
        take_those_left(check, steps, backend)
        if any(record.outcomes[name].verdict == UNFINISHED for name in steps):
            print("Time is up. To take the steps that are left: make gpu-check OPTIONS=--resume")
    print(f"\n{record.summary()}\n\nThe report is in {options.report}")
    return int(record.verdict() != PASSED)


if __name__ == "__main__":
    sys.exit(main())
