"""Runs a block of code under the race checker."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from torchferry import _private_torch, _sim
from torchferry.sim._machine import enable
from torchferry.sim._races import Race, RaceError, describe_races, to_race
from torchferry.sim._slow import Slow, by_line, describe_slow


class Report:
    """The `races` and `slow` copies that a `check()` block found. It is complete once the block has ended."""

    def __init__(self) -> None:
        self.races: list[Race] = []
        self._tallies: list[_sim.Slow] = []
        self._timeline: list[_sim.Span] = []

    @property
    def slow(self) -> list[Slow]:
        return by_line(self._tallies)

    def __str__(self) -> str:
        return "\n\n".join([*describe_slow(self.slow), describe_races(self.races)])


_open_reports: list[Report] = []
_undo = contextlib.ExitStack()
_changing = threading.Lock()


def _collect() -> None:
    """Gives new races to the innermost open block, and the other findings to every open block."""
    races, tallies, timeline = _sim.take_findings()
    _open_reports[-1].races += map(to_race, races)
    _open_reports[0]._timeline += timeline
    for report in _open_reports:
        report._tallies += tallies


@contextlib.contextmanager
def watch(timeline: bool = False) -> Iterator[Report]:
    """As `check`, but raises nothing. Only the outermost block can have a timeline."""
    if _sim.device_count() == 0:
        enable()
    report = Report()
    with _changing:
        if _open_reports:
            _collect()
        _sim.start_watching(timeline)
        _open_reports.append(report)
        if len(_open_reports) == 1:
            _undo.callback(_private_torch.wrap_backward(lambda run: functools.partial(_sim.call_backward, run)))
    try:
        yield report
    finally:
        if not _sim.in_bad_fork():
            with _changing:
                try:
                    _collect()
                finally:
                    _open_reports.remove(report)
                    _sim.stop_watching()
                    if not _open_reports:
                        _undo.close()


@contextlib.contextmanager
def check() -> Iterator[Report]:
    """Checks what every thread does on the simulator during the block, enabling it if need be. Yields a `Report`.

    Raises `RaceError` at the end of the block if anything raced, with the block's own exception, if any, as its cause.

    >>> import torch, torchferry as ferry
    >>> with ferry.sim.check() as report:
    ...     total = torch.ones(4, device="sim").cpu().sum()
    >>> report.races
    []
    """
    report = Report()
    try:
        with watch() as report:
            yield report
    except Exception as error:
        if report.races:
            raise RaceError(report.races) from error
        raise
    if report.races:
        raise RaceError(report.races)
