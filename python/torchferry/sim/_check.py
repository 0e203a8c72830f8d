"""Runs a block of code under the race checker."""

import contextlib
import threading
from collections.abc import Iterator

from torchferry import _sim
from torchferry.sim._machine import enable
from torchferry.sim._races import Race, RaceError, describe_races, to_race
from torchferry.sim._slow import Slow, by_line, describe_slow


class Report:
    """What a `check()` block found. It is complete once the block has ended."""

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
_changing = threading.Lock()


def _collect() -> None:
    """Races go to the innermost block, which answers for them. The rest goes to all."""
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


@contextlib.contextmanager
def check() -> Iterator[Report]:
    """Checks what every thread does on sim during the block, and raises `RaceError` at its end if anything raced.

    It enables the simulator if need be. If the block raced and also raised, perhaps on stale values, its exception
    becomes the cause of the `RaceError`.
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
