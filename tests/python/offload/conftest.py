import gc

import pytest
import torch

import torchferry as ferry


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    gc.freeze()  # so that the collections in a test look only at what it made
    with torch.no_grad():
        yield
    gc.collect()
    gc.unfreeze()
    ferry.sim.set_memory_limit(None)
    ferry.sim.set_pinned_limit(None)


@pytest.fixture
def small_slabs(monkeypatch):
    """Slabs of 32 KiB, so that small weights lie across them as large ones do."""
    monkeypatch.setattr(ferry._C, "LARGEST_SLAB", 32 << 10)
    return 32 << 10
