"""How often the driver is called. Each call costs microseconds on a GPU, and each wait far more."""

import pytest
import torch
from batches import assert_arrived, both_layouts, make, placed

import torchferry as ferry


@pytest.fixture
def thousand():
    return [torch.rand(50) if index % 3 else torch.randint(99, (7,)) for index in range(1000)]


@pytest.mark.parametrize(("target", "waits"), [("device", 0), ("cpu", 1)])
def test_stats_show_one_copy_for_a_thousand_tensors(machine, device, thousand, target, waits):
    sources, target = (thousand, device) if target == "device" else (placed(thousand, device), "cpu")
    machine.warm_up(lambda: ferry.to(sources, target))
    before = ferry.stats()
    moved = ferry.to(sources, target)
    after = ferry.stats()
    assert (after.copies - before.copies, after.host_waits - before.host_waits) == (1, waits)
    assert_arrived(moved, thousand, target)


@both_layouts
@pytest.mark.only_on("sim", "standin")
def test_a_thousand_uploads(machine, device, thousand, packed):
    machine.warm_up(lambda: ferry.to(thousand, device, packed=packed))
    with machine.counting() as calls:
        ferry.to(thousand, device, packed=packed)
    assert 1 <= calls["h2d"] <= (1 if packed else 2)
    assert calls["d2d"] + calls["kernels"] <= (0 if packed else 16)
    assert calls["host_waits"] == calls["pageable"] == 0


@pytest.mark.only_on("sim", "standin")
def test_a_thousand_downloads(machine, device, thousand):
    resident = placed(thousand, device)
    machine.warm_up(lambda: ferry.to(resident, "cpu"))
    with machine.counting() as calls:
        ferry.to(resident, "cpu")
    assert (calls["d2h"], calls["host_waits"], calls["pageable"]) == (1, 1, 0)
    assert calls["d2d"] + calls["kernels"] <= 16


@pytest.mark.parametrize("kind", ["large", "large-pinned"])
@pytest.mark.only_on("sim", "standin")
def test_large_uploads_overlap_compute_and_never_start_from_pageable_memory(machine, device, kind):
    values = make(kind)
    with machine.counting() as calls:
        ferry.to(values, device)
    assert calls["side_copies"] == calls["h2d"] >= len(values)
    assert calls["pageable"] == 0


@pytest.mark.only_on("sim", "standin")
def test_a_steady_loop_allocates_nothing(machine, device):
    values = make()

    def steps(count):
        for _ in range(count):
            ferry.to(ferry.to(values, device), "cpu")

    steps(10)
    with machine.counting() as calls:
        steps(20)
    assert calls["device_allocs"] == calls["pinned_allocs"] == 0
