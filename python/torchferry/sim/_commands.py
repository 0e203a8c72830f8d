"""`python -m torchferry check` and `trace`: run a script on sim, watched."""

import argparse
import json
import runpy
import sys
import threading
import traceback
from pathlib import Path

from torchferry.sim._check import Report, watch
from torchferry.sim._machine import enable
from torchferry.sim._trace import to_trace


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, default=2, metavar="N", help="how many to simulate (default: 2)")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    parser.set_defaults(run=_check, parser=parser)


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="before the script or last of all (default: trace.json)")
    add_check_arguments(parser)
    parser.set_defaults(run=_trace)


def _run_script(script: Path, arguments: list[str]) -> int:
    """Runs it as `python script arguments` would, and returns its exit status."""
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        # What the interpreter does at exit. A thread that the script left running is still part of the program.
        threading._shutdown()  # type: ignore[attr-defined]
    return 0


def _watch_script(options: argparse.Namespace, timeline: bool) -> tuple[int, Report]:
    with watch(timeline) as report:
        status = _run_script(options.script, options.arguments)
    sys.stdout.flush()
    print(report, file=sys.stderr)
    return status, report


def _prepare(options: argparse.Namespace) -> None:
    if not options.script.is_file():
        options.parser.error(f"there is no file {options.script}")
    try:
        enable(options.devices)
    except ValueError as error:
        options.parser.error(str(error))


def _check(options: argparse.Namespace) -> int:
    _prepare(options)
    status, report = _watch_script(options, timeline=False)
    return status or int(bool(report.races))


def _trace(options: argparse.Namespace) -> int:
    if options.output is None and options.arguments[-2:-1] in (["-o"], ["--output"]):
        *options.arguments, _, options.output = options.arguments
    _prepare(options)
    path = Path(options.output or "trace.json")
    try:
        file = path.open("w")  # Before the run, which may be long and may change directory.
    except OSError as error:
        options.parser.error(f"cannot write {path}: {error.strerror}")
    with file:
        status, report = _watch_script(options, timeline=True)
        json.dump(to_trace(report._timeline), file)
    print(f"Wrote {path}. Open it at https://ui.perfetto.dev", file=sys.stderr)
    return status
