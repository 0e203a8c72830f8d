import signal

import pytest

import torchferry as ferry
from torchferry.sim import _cuda

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Registration lasts for the process, and must precede the first backward(). Under --cuda the devices exist already.
if not _cuda.is_active():
    ferry.sim.enable(devices=4)


@pytest.fixture
def small_staging():
    """Blocks of 8 KiB, four in each direction, so that small tensors take the paths of large ones."""
    ferry.set_staging_limit(64 << 10)
    yield
    ferry.set_staging_limit(128 << 20)
