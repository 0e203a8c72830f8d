"""The hook for `python -m torchferry check -m pytest`, which watches the whole run."""

import contextlib
from collections.abc import Generator

import pytest

from torchferry.sim._check import watch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Keeps the races of a test that is marked `ferry_races` out of the command's report."""
    with watch() if item.get_closest_marker("ferry_races") else contextlib.nullcontext():
        return (yield)
