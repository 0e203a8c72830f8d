"""The workload of a program on the simulator, with and without the race checker.

A process cannot change its simulator, so each contender has its own, which runs this module. That runs the program once
for each line that it reads, and so its imports do not pad the times.
"""

import contextlib
import io
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import torchferry as ferry
from torchferry._tools.bench.contest import Contender, Contest, Request, Run, Target
from torchferry._tools.bench.machine import Unavailable

DONE = "torchferry bench: done\n"
CHECK = ("-m", "torchferry", "check")


def contests(request: Request) -> Iterator[Contest]:
    if request.script is None or not request.script.is_file():
        raise Unavailable("--script, with the file of a program that runs on sim")
    if request.machine.device.type != "sim":
        raise Unavailable("the simulator: add --device sim")
    with contextlib.ExitStack() as processes:
        contenders = [Contender("plain sim", "limit", processes.enter_context(_runner(request.script)))]
        targets = []
        for options, ratio in [((), 2), (("--cuda",), 3)][: 2 if torch.version.cuda else 1]:
            name, run = " ".join(("check", *options)), _runner(request.script, *CHECK, *options)
            contenders.append(Contender(name, "torchferry", processes.enter_context(run)))
            targets.append(Target(name, ratio, ("plain sim",)))
        yield Contest(
            request.workload,
            "up",
            f"the elapsed time of {request.script.name}",
            0,
            contenders,
            None,
            targets=tuple(targets),
            measures_the_host=True,
            has_long_runs=True,
            in_other_processes=True,
        )


@contextlib.contextmanager
def _runner(script: Path, *launcher: str) -> Iterator[Run]:
    command = [sys.executable, *launcher, "-m", __name__, str(script)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # a program may prefer a GPU to sim
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):

        def run() -> None:
            assert process.stdin is not None and process.stdout is not None
            print(file=process.stdin, flush=True)
            if DONE not in process.stdout:
                errors.seek(0)
                raise RuntimeError(f"{script} did not run to its end:\n{errors.read()}")

        run()
        yield run


def _serve(script: str) -> None:
    if not torch.cuda.is_available():
        ferry.sim.enable()
    for _ in sys.stdin:
        sys.argv = [script]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                runpy.run_path(script, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
        if not ferry.sim.counters()["kernels"]:
            sys.exit("It ran nothing on the simulator.")
        print(f"\n{DONE}", end="", flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
