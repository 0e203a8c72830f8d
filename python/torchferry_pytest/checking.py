"""The hooks that --ferry-check turns on."""

import contextlib
from collections.abc import Generator

import pytest

from torchferry import sim


def pytest_configure() -> None:
    sim.enable()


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
