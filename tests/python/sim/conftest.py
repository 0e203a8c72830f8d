import pytest
import torch

from torchferry import _sim, sim


@pytest.fixture(autouse=True)
def _idle_machine():
    """Each test starts with nothing queued or cached, and leaves the settings as it found them."""
    module = torch.get_device_module(_sim.device_type())
    for index in sim.contexts():
        module.synchronize(index)
    module.empty_cache()
    costs = sim.configure()
    with module.device(0):
        yield
    sim.configure(**costs)
    sim.set_memory_limit(None)
    sim.set_pinned_limit(None)
