import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import torchferry as ferry
from torchferry.sim import _cuda

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests give workers local functions, which Python 3.14's default way to start them cannot pickle.
multiprocessing.set_start_method("fork", force=True)

# Registration lasts for the process, and must precede the first backward(). Under --cuda the devices exist already.
if not _cuda.is_active():
    ferry.sim.enable(devices=4)


# Their modules import heavy libraries or need a special start, so they are collected only if -m or a path names them.
ON_REQUEST = ("integrations", "frameworks", "cuda")


def pytest_ignore_collect(collection_path, config):
    if not collection_path.match("test_*.py"):
        return None
    markers = set(re.findall(r"pytest\.mark\.(\w+)", collection_path.read_text())).intersection(ON_REQUEST)
    return (bool(markers) and markers.isdisjoint(re.findall(r"\w+", config.option.markexpr))) or None


def pytest_itemcollected(item):
    """Marks each test with the part of the package that its folder mirrors."""
    if item.path.is_relative_to(here := Path(__file__).parent) and item.path.parent != here:
        item.add_marker(item.path.relative_to(here).parts[0])


@pytest.fixture
def small_staging():
    """Blocks of 8 KiB, four in each direction, so that small tensors take the paths of large ones."""
    ferry.set_staging_limit(64 << 10)
    yield
    ferry.set_staging_limit(128 << 20)


@pytest.fixture
def installed():
    ferry.compat.install()
    yield
    ferry.compat.uninstall()


@pytest.fixture
def run_python():
    """Runs Python with the given arguments, with any ranks that it starts on loopback, and returns what it printed."""

    def run(*arguments):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = str(free.getsockname()[1])
        settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *(str(argument).replace("{port}", port) for argument in arguments)]
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
