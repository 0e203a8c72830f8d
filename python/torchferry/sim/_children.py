"""Extends a command to the program's child processes, and brings their findings into the checker's report.

The checker names a folder in the environment. Each child writes its report there as it exits.
"""

import atexit
import contextlib
import json
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from torchferry import _sim
from torchferry._adapters.torch.simulator import on_cuda_init
from torchferry.sim import _check
from torchferry.sim._check import Report

_FOLDER, _TIMELINE = "TORCHFERRY_REPORTS", "TORCHFERRY_TIMELINE"
_exit_now = os._exit


def set_up_at_startup(variable: str, **settings: object) -> None:
    """Has each Python that starts from now on run _startup/sitecustomize.py, which reads `settings` in `variable`."""
    path = [str(Path(__file__).with_name("_startup")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(path)))
    os.environ[variable] = json.dumps({**settings, "torch": os.path.realpath(torch.__path__[0])})


def call_in_os_exit(finish: Callable[[int], int]) -> None:
    """Has `os._exit`, which skips all other cleanup, pass its status through `finish`."""
    os._exit = lambda status: _exit_now(finish(status))


class _Child:
    """This process as a child. Its file is empty from its first use of cuda until it has reported."""

    current: "_Child | None" = None

    def __init__(self, folder: str) -> None:
        self.pid = os.getpid()
        self.file = Path(folder, f"{self.pid}-{os.urandom(4).hex()}")
        self.report = _check.open_report(timeline=bool(os.environ.get(_TIMELINE)))
        _Child.current = self
        atexit.register(self.finish)
        call_in_os_exit(self.finish)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):  # The command has ended.
            partial = self.file.with_suffix(".partial")
            partial.write_bytes(data)
            partial.replace(self.file)

    def finish(self, status: int = 0) -> int:
        if os.getpid() == self.pid and not _sim.in_bad_fork():
            _check.collect()
            self.write(pickle.dumps(self.report))
        return status


def _after_fork() -> None:
    _Child.current = None
    if _FOLDER in os.environ and not _sim.in_bad_fork():
        _Child(os.environ[_FOLDER])


def _note_use_of_cuda() -> None:
    if _Child.current is not None:
        _Child.current.write(b"")


def report_to_parent() -> None:
    """If a command is gathering reports, checks the rest of this process for it."""
    on_cuda_init(_note_use_of_cuda)
    if _FOLDER in os.environ:
        _Child(os.environ[_FOLDER])


def start_gathering(timeline: bool) -> Callable[[Report], None]:
    """Has the children that start from now on report. Returns a function that adds their findings to a report."""

    def gather(report: Report) -> None:
        for file in sorted(Path(folder).iterdir()):
            if not file.suffix:
                data = file.read_bytes()
                report._add_child(pickle.loads(data) if data else None)
                file.unlink()
        with contextlib.suppress(OSError):  # A child that is still running may be writing.
            os.rmdir(folder)

    folder = tempfile.mkdtemp(prefix="torchferry-")
    os.environ.update({_FOLDER: folder, _TIMELINE: "1" * timeline})
    return gather


os.register_at_fork(after_in_child=_after_fork)
