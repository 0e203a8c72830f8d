"""The hooks that --ferry-check turns on."""

import contextlib
from collections.abc import Generator

import pytest

from torchferry import sim
from torchferry.sim import _cuda
from torchferry.sim._check import CUDA_HINT


def pytest_configure() -> None:
    if not _cuda.is_active():
        sim.enable()


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    counters = sim.counters()
    # With pytest-xdist the tests ran in other processes.
    if not any(
        counters[name] for name in ("h2d", "d2h", "d2d", "kernels")
    ) and not terminalreporter.config.pluginmanager.has_plugin("dsession"):
        hint = "" if _cuda.is_active() else f" {CUDA_HINT}"
        terminalreporter.write_line(f"--ferry-check checked nothing: no test used the simulator.{hint}", yellow=True)


def _checked(item: pytest.Item) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if item.get_closest_marker("ferry_races") else sim.check()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Spans the phases, so that a copy that a fixture starts is still known in the test.

    Between the phases pytest itself prints a failed test's tensors, which is not the test's race.
    """
    with contextlib.suppress(sim.RaceError), _checked(item):
        outcome = yield
    return outcome


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    try:
        with _checked(item):
            return (yield)
    except sim.RaceError as error:
        if error.__cause__ is not None:
            raise
        races = str(error)
    pytest.fail(races, pytrace=False)  # The traceback would show only this plugin.


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call
