import os
import socket
import subprocess
import sys

import pytest

from torchferry import compat


@pytest.fixture
def installed():
    compat.install()
    yield
    compat.uninstall()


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
