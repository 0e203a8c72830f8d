"""`make gpu-check` repeats tests under torch's other allocators. That shows nothing if torch ignores the setting."""

import os

import pytest
import torch


@pytest.mark.only_on("gpu")
def test_the_allocator_is_the_one_that_was_asked_for(device):
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    held = torch.empty(32 << 20, dtype=torch.uint8, device=device)
    if "backend:cudaMallocAsync" in settings:
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    else:
        segments = [one for one in torch.cuda.memory_snapshot() if one["allocated_size"] >= held.nbytes]
        assert {one["is_expandable"] for one in segments} == {"expandable_segments:True" in settings}
