"""The cuda front end. Run with: python -m torchferry check --cuda --devices 4 -m pytest -m cuda"""

import pytest
import torch

from torchferry.sim import _cuda


@pytest.fixture(autouse=True)
def _idle_devices():
    assert _cuda.is_active(), "Start pytest with: python -m torchferry check --cuda --devices 4 -m pytest"
    torch.manual_seed(0)
    torch.cuda.set_device(0)
    yield
    for index in range(2):
        torch.cuda.synchronize(index)
