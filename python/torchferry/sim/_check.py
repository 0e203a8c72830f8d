"""Runs a block of code under the race checker."""

import contextlib
import threading
from collections.abc import Iterator

from torchferry import _sim
from torchferry._adapters.torch.simulator import wrap_backward
from torchferry._support.patches import Patches
from torchferry.sim._machine import enable
from torchferry.sim._races import Race, RaceError, counted, describe_races, to_race
from torchferry.sim._slow import Slow, by_line, describe_slow, to_slow
from torchferry.sim._trace import Bar, to_bar

CUDA_HINT = 'For a program that names "cuda", use `python -m torchferry check --cuda`.'


class Report:
    """The `races` and `slow` copies that a `check()` block found. It is complete once the block has ended."""

    def __init__(self, *, _timeline: bool = False) -> None:
        self.races: list[Race] = []
        self._tallies: list[Slow] = []
        self._timeline: list[Bar] | None = [] if _timeline else None
        self._copies = self._kernels = 0  # How many were checked.
        self._children = 0  # The child processes that checked anything.
        self._gaps: list[str] = []  # Why the report does not cover the whole program.

    @property
    def slow(self) -> list[Slow]:
        return by_line(self._tallies)

    @property
    def _is_empty(self) -> bool:
        return self._copies + self._kernels == 0

    def _add_child(self, child: "Report | None") -> None:
        """Adds the findings of another process, or notes that it left none."""
        if child is None:
            self._gaps.append("A child process used cuda, but was killed or is still running, so it was not checked.")
        elif not child._is_empty:
            self.races += child.races
            self._tallies += child._tallies
            self._copies += child._copies
            self._kernels += child._kernels
            self._children += 1
            if self._timeline is not None:
                self._timeline += child._timeline or []

    def _coverage(self) -> str:
        if self._is_empty:
            hint = "" if _sim.device_type() == "cuda" else f" {CUDA_HINT}"
            return f"Nothing was checked: no copy or kernel ran on {_sim.device_type()}.{hint}"
        copies, kernels = counted(self._copies, "copy", "copies"), counted(self._kernels, "kernel")
        children = f", with those of {counted(self._children, 'child process', 'child processes')}"
        return f"Checked {copies} and {kernels} on {_sim.device_type()}{children if self._children else ''}."

    def __str__(self) -> str:
        paragraphs = [*describe_slow(self.slow), "\n".join([self._coverage(), *dict.fromkeys(self._gaps)])]
        if self.races or not (self._is_empty or self._gaps):
            paragraphs.append(describe_races(self.races))
        return "\n\n".join(paragraphs)


_open_reports: list[Report] = []
_patches = Patches()
_changing = threading.RLock()


def is_watching() -> bool:
    return bool(_open_reports)


def collect() -> None:
    """Gives new races to the innermost open report, and the other findings to every open report."""
    with _changing:
        races, tallies, spans, copies, kernels = _sim.take_findings()
        _open_reports[-1].races += map(to_race, races)
        slow = list(map(to_slow, tallies))
        for report in _open_reports:
            report._tallies += slow
            report._copies += copies
            report._kernels += kernels
            if report._timeline is not None:
                report._timeline += map(to_bar, spans)


def open_report(timeline: bool = False) -> Report:
    """Starts watching, and returns the report that `collect` fills."""
    if _sim.device_count() == 0:
        enable()
    report = Report(_timeline=timeline)
    with _changing:
        if _open_reports:
            collect()
        else:
            wrap_backward(_patches, _sim.call_backward)
        _sim.start_watching(timeline)
        _open_reports.append(report)
    return report


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """As `check`, but raises nothing."""
    report = open_report()
    try:
        yield report
    finally:
        if not _sim.in_bad_fork():
            with _changing:
                try:
                    collect()
                finally:
                    _open_reports.remove(report)
                    _sim.stop_watching()
                    if not _open_reports:
                        _patches.undo()


@contextlib.contextmanager
def check() -> Iterator[Report]:
    """Checks what every thread does on the simulator during the block, enabling it if need be. Yields a `Report`.

    Raises `RaceError` at the end of the block if anything raced, with the block's own exception, if any, as its cause.

    Examples:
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
