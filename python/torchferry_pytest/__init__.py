"""torchferry's pytest plugin. pytest loads it everywhere, so it imports torch only when given --ferry-check."""

import sys

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--ferry-check",
        action="store_true",
        help="enable torchferry's simulated accelerator and fail the tests that have a transfer race on it",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ferry_races: races on purpose, so --ferry-check leaves it alone")
    if config.getoption("--ferry-check"):
        config.pluginmanager.import_plugin("torchferry_pytest.checking")
    if "torchferry.sim._check" in sys.modules and sys.modules["torchferry.sim._check"].is_watching():
        config.pluginmanager.import_plugin("torchferry_pytest.under_command")
