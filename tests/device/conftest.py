"""The contract of a transfer, on the back end that --backend names. It needs a pytest process of its own."""

import inspect

import pytest

import torchferry as ferry

pytest.register_assert_rewrite("batches", "machine")

from backends import BACKENDS, MissingBackend  # noqa: E402
from machine import Machine  # noqa: E402

BACKEND = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(BACKENDS), default="sim", help="where the device tests run")
    parser.addoption("--warm-up", action="store_true", help="run a test that stalls a stream without its stalls first")


def pytest_configure(config):
    name = config.getoption("backend")
    try:
        config.stash[BACKEND] = BACKENDS[name]()
    except MissingBackend as error:
        raise pytest.UsageError(f"--backend={name}: {error}") from None


def pytest_report_header(config):
    return f"back end: {config.getoption('backend')}, {config.stash[BACKEND].module.get_device_name(0)}"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A real driver may wait for a stalled stream while it loads a kernel or grows a pool, so a first run does both."""
    if not pyfuncitem.config.getoption("warm_up"):
        return None
    machine = pyfuncitem.funcargs["machine"]
    machine.skipped_stalls = 0
    try:
        pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters})
    except (Exception, pytest.fail.Exception):
        if machine.skipped_stalls == 0:  # otherwise the test may need its stalls to pass
            raise
    finally:
        had_stalls, machine.skipped_stalls = machine.skipped_stalls > 0, None
    machine.settle()
    return None if had_stalls else True  # None has pytest run the test, now with its stalls


@pytest.fixture(scope="session")
def _machine(pytestconfig):
    return Machine(pytestconfig.stash[BACKEND])


@pytest.fixture(autouse=True)
def machine(_machine):
    yield _machine
    _machine.settle()


@pytest.fixture
def device(machine):
    return machine.device


@pytest.fixture
def peer(machine):
    return machine.peer or pytest.skip("needs two devices")


@pytest.fixture
def small_staging():
    """Four blocks of 64 KiB in each direction, so that a batch of a megabyte has to stream through them."""
    limit = 512 << 10
    ferry.set_staging_limit(limit)
    yield limit
    ferry.set_staging_limit(128 << 20)
