"""The contract of a transfer, on the back end that --backend names. It needs a pytest process of its own."""

import gc
import inspect
import multiprocessing

import pytest

import torchferry as ferry

pytest.register_assert_rewrite("batches", "machine")

from backends import BACKENDS, MissingBackend  # noqa: E402
from machine import Machine  # noqa: E402

BACKEND = pytest.StashKey()

# The tests give workers local functions, which Python 3.14's default way to start them cannot pickle.
multiprocessing.set_start_method("fork", force=True)


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(BACKENDS), default="sim", help="where the device tests run")


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*backends): is written for these back ends alone")
    config.addinivalue_line("markers", "counts_memory: relies on the figures or the cap of torch's default allocator")
    name = config.getoption("backend")
    try:
        config.stash[BACKEND] = BACKENDS[name]()
    except MissingBackend as error:
        raise pytest.UsageError(f"--backend={name}: {error}") from None


def pytest_report_header(config):
    return f"back end: {config.getoption('backend')}, {config.stash[BACKEND].module.get_device_name(0)}"


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are written for other back ends, so that a skip always means that one went unshown."""

    def belongs(item):
        return all(config.getoption("backend") in marker.args for marker in item.iter_markers("only_on"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
    gc.freeze()  # so that a collection during a stall is over long before the stall


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["machine"].run(lambda: pyfuncitem.obj(**arguments))
    return True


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
def empty_pools(machine):
    """Leaves torch no idle device memory. As a fixture it does so once, and later attempts need no allocation."""
    gc.collect()
    machine.settle()
    machine.module.empty_cache()


@pytest.fixture
def empty_staging():
    """A block that an earlier test's small upload has left without an event would get one behind the next stall."""
    ferry.set_staging_limit(64 << 20)
    ferry.set_staging_limit(128 << 20)


@pytest.fixture
def small_staging():
    """Four blocks of 64 KiB in each direction, so that a batch of a megabyte has to stream through them."""
    limit = 512 << 10
    ferry.set_staging_limit(limit)
    yield limit
    ferry.set_staging_limit(128 << 20)
