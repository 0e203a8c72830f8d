"""The cuda front end. Run with: python -m torchferry check --cuda --devices 4 -m pytest tests/cuda"""

import pytest
import torch

from torchferry.sim import _cuda


def pytest_configure():
    if not _cuda.is_active():
        raise pytest.UsageError("Start pytest with: python -m torchferry check --cuda --devices 4 -m pytest")


@pytest.fixture(autouse=True)
def _idle_devices():
    torch.manual_seed(0)
    torch.cuda.set_device(0)
    yield
    for index in range(2):
        torch.cuda.synchronize(index)
