"""The arguments of `profile`, and the run of the program under it."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from torchferry._tools.profile.report import describe, make_report
from torchferry._tools.profile.session import Session
from torchferry.sim._children import call_in_os_exit
from torchferry.sim._program import add_program_arguments, require_program, run_program

_NOTHING = (
    "torchferry profile: nothing was measured. It needs two steps that use an accelerator, in this process. A step "
    "is a batch from a loader, a step of an optimizer, a forward of an offloaded model, or a line that reads a "
    'result. Without a GPU, call torchferry.sim.enable() first and use the device "sim:0".'
)


def add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there; rank N > 0 adds .N")
    add_program_arguments(parser)
    parser.set_defaults(run=_run, parser=parser)


def _run(options: argparse.Namespace) -> int:
    require_program(options)
    rank, path = os.environ.get("RANK"), options.json and options.json.absolute()
    if path and rank not in (None, "0"):
        path = path.with_name(f"{path.name}.{rank}")
    try:
        file = path and path.open("w")  # before the run, which may be long
    except OSError as error:
        options.parser.error(f"cannot write {path}: {error.strerror}")
    pid, stderr, session = os.getpid(), sys.stderr, Session()

    def finish(status: int, has_returned: bool = False) -> int:
        if os.getpid() != pid or session.is_closed:
            return status
        # After an error the device may never finish, as with a collective that no other rank joins.
        report = make_report(session.close(may_wait=has_returned and status == 0), rank)
        with contextlib.suppress(ValueError):  # the program may have closed it
            sys.stdout.flush()
        stderr.write(f"\n{describe(report) if report else _NOTHING}\n")  # at once, so that ranks do not mix their lines
        stderr.flush()
        if file:
            with file:
                json.dump(report or {"bound_by": None}, file, indent=1)
        return status or int(report is None)

    call_in_os_exit(finish)
    os.register_at_fork(after_in_child=session.abandon)
    return finish(run_program(options), has_returned=True)
