"""`python -m torchferry check` and `trace`: run a program on the simulator, watched."""

import argparse
import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from torchferry import _sim
from torchferry.sim import _check, _children, _cuda
from torchferry.sim._check import CUDA_HINT, Report
from torchferry.sim._machine import enable
from torchferry.sim._program import add_program_arguments, require_program, run_program
from torchferry.sim._trace import to_trace

_MOST_DEVICES = 16


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cuda", action="store_true", help='simulate "cuda", with a CUDA build of torch, and not "sim"'
    )
    parser.add_argument("--devices", type=int, default=2, metavar="N", help="how many to simulate (default: 2)")
    add_program_arguments(parser)
    parser.set_defaults(run=_run_check, parser=parser)


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="before the script or last of all (default: trace.json)")
    add_check_arguments(parser)
    parser.set_defaults(run=_run_trace)


def _prepare(options: argparse.Namespace) -> None:
    """Checks the options and starts the simulator, which under --cuda takes a new process."""
    require_program(options)
    if not 1 <= options.devices <= _MOST_DEVICES:
        options.parser.error(f"devices must be from 1 to {_MOST_DEVICES}, but is {options.devices}")
    if _cuda.is_active():
        if options.devices > (count := _sim.device_count()):
            options.parser.error(f"this process runs under --cuda already, with only {count} devices")
        return
    if options.cuda:
        _cuda.restart(options.devices, sys.orig_argv[1:])
    enable(options.devices)


def _watch_program(options: argparse.Namespace, conclude: Callable[[Report], bool], timeline: bool = False) -> int:
    """Runs the program and prints the report. `conclude` then says whether the findings fail the command."""
    pid, report, gather = os.getpid(), _check.open_report(timeline), _children.start_gathering(timeline)

    def finish(status: int) -> int:
        if os.getpid() != pid or finished.is_set():  # A forked child reports to its parent.
            return status
        finished.set()
        _check.collect()
        gather(report)
        if report._is_empty and CUDA_HINT in report._gaps:  # An empty report gives the hint already.
            report._gaps.remove(CUDA_HINT)
        if status != 0:
            report._gaps.insert(0, f"The program failed with status {status}. What it did not reach was not checked.")
        with contextlib.suppress(ValueError):  # The program may have closed it.
            sys.stdout.flush()
        sys.stderr = stderr  # The program may have redirected it.
        print(report, file=stderr, flush=True)
        failed = conclude(report)
        return status or int(failed or report._is_empty or bool(report._gaps))

    def note_failure(error: Exception) -> None:
        if not _cuda.is_active() and re.search("cuda|nvidia|nccl|gpu", str(error), re.IGNORECASE):
            report._gaps.append(CUDA_HINT)

    finished, stderr = threading.Event(), sys.stderr
    _children.call_in_os_exit(finish)
    return finish(run_program(options, note_failure))


def _run_check(options: argparse.Namespace) -> int:
    _prepare(options)
    return _watch_program(options, lambda report: bool(report.races))


def _run_trace(options: argparse.Namespace) -> int:
    if options.output is None and options.arguments[-2:-1] in (["-o"], ["--output"]):
        *options.arguments, _, options.output = options.arguments
    _prepare(options)
    path = Path(options.output or "trace.json")
    try:
        file = path.open("w")  # Before the run, which may be long and may change directory.
    except OSError as error:
        options.parser.error(f"cannot write {path}: {error.strerror}")

    def write(report: Report) -> bool:
        with file:
            json.dump(to_trace(report._timeline or []), file)
        print(f"Wrote {path}. Open it at https://ui.perfetto.dev", file=sys.stderr, flush=True)
        return False

    return _watch_program(options, write, timeline=True)
