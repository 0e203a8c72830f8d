"""The arguments of `profile`, and the run of the program under it."""

import argparse
import atexit
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TextIO

from torchferry._tools.profile.report import Report, describe, make_report
from torchferry._tools.profile.session import Session
from torchferry.sim._children import call_in_os_exit, set_up_at_startup
from torchferry.sim._program import add_program_arguments, require_program, run_program

_NOTHING = (
    "torchferry profile: nothing was measured. It needs two steps that use an accelerator, on the main thread. A step "
    "is a batch from a loader, a step of an optimizer, a forward of an offloaded model, or a line that reads a result. "
    'Without a GPU, call torchferry.sim.enable() first and use the device "sim:0", or run a CUDA program as it is: '
    "python -m torchferry check --cuda --devices 1 -m torchferry profile script.py"
)


def add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there; rank N > 0 adds .N")
    add_program_arguments(parser)
    parser.set_defaults(run=_run, parser=parser)


def _run(options: argparse.Namespace) -> int:
    require_program(options)
    path = str(options.json.absolute()) if options.json else None
    try:
        if path:  # before the run, which may be long
            _file_of_rank(path, os.environ.get("RANK")).write_text(json.dumps({"bound_by": None}))
    except OSError as error:
        options.parser.error(f"cannot write {error.filename}: {error.strerror}")
    descriptor, reported = tempfile.mkstemp(prefix="torchferry-")  # a child that has reported deletes it
    os.close(descriptor)
    set_up_at_startup("TORCHFERRY_PROFILE", path=path, reported=reported)
    stderr, session = sys.stderr, Session()

    def finish(status: int, has_returned: bool = False) -> int:
        if session.is_closed:
            return status
        # After an error the device may never finish, as with a collective that no other rank joins.
        report = make_report(session.close(may_wait=has_returned and status == 0))
        has_child_reported = not os.path.exists(reported)
        Path(reported).unlink(missing_ok=True)
        if report:
            _publish(report, stderr, _file_of_rank(path, report["rank"]) if path else None)
        elif not has_child_reported:
            _say(_NOTHING, stderr)
            return status or 1
        return status

    call_in_os_exit(finish)
    os.register_at_fork(after_in_child=session.abandon)
    return finish(run_program(options), has_returned=True)


def profile_child(path: str | None, reported: str) -> None:
    """For a Python that the program has started, such as a rank. One that takes no steps says nothing."""
    stderr, session = sys.stderr, Session()

    def finish(status: int = 0) -> int:
        if not session.is_closed and (report := make_report(session.close(may_wait=False))):
            suffix = report["rank"] or f"pid{os.getpid()}"
            _publish(report, stderr, _file_of_rank(path, suffix) if path else None)
            Path(reported).unlink(missing_ok=True)
        return status

    atexit.register(finish)
    call_in_os_exit(finish)
    os.register_at_fork(after_in_child=session.abandon)


def _file_of_rank(path: str, rank: str | None) -> Path:
    return Path(path if rank in (None, "0") else f"{path}.{rank}")


def _publish(report: Report, stderr: TextIO, file: Path | None) -> None:
    _say(describe(report), stderr)
    if file:
        file.write_text(json.dumps(report, indent=1))


def _say(text: str, stderr: TextIO) -> None:
    with contextlib.suppress(ValueError):  # the program may have closed it
        sys.stdout.flush()
    stderr.write(f"\n{text}\n")  # at once, so that ranks do not mix their lines
    stderr.flush()
