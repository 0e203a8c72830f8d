import pytest
import torch

from torchferry import sim


@pytest.fixture(autouse=True)
def _idle_machine():
    """Each test starts with nothing queued or cached, and leaves the settings as it found them."""
    for index in sim.contexts():
        torch.sim.synchronize(index)
    torch.sim.empty_cache()
    costs = sim.configure()
    with torch.sim.device(0):
        yield
    sim.configure(**costs)
    sim.set_memory_limit(None)
    sim.set_pinned_limit(None)
