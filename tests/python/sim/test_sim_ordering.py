"""Copies run as late as CUDA's rules allow, and no later."""

import threading

import pytest
import torch

from torchferry import sim
from torchferry.sim._testing import Fault, busy, failing

VALUES = torch.arange(1.0, 9.0)


def counted(action):
    before = sim.counters()
    action()
    return {key: value - before[key] for key, value in sim.counters().items()}


@pytest.mark.ferry_races
def test_a_download_is_stale_until_the_host_waits_even_if_kernels_follow():
    for _ in range(200):
        x = VALUES.to("sim")
        y = x.to("cpu", non_blocking=True)
        x.add_(1)
        assert y.isnan().all()
        torch.sim.synchronize()
        assert torch.equal(y, VALUES)


@pytest.mark.ferry_races
def test_a_pinned_source_is_read_late_and_a_pageable_one_at_the_call():
    pinned, pageable = VALUES.pin_memory(), VALUES.clone()
    late, early = pinned.to("sim", non_blocking=True), pageable.to("sim", non_blocking=True)
    pinned.zero_()
    pageable.zero_()
    assert not late.cpu().any()
    assert torch.equal(early.cpu(), VALUES)


@pytest.mark.ferry_races
def test_another_stream_sees_an_upload_only_after_waiting():
    side = torch.sim.Stream()
    with torch.sim.stream(side):
        x = VALUES.to("sim", non_blocking=True)
    assert x.cpu().isnan().all()
    torch.sim.current_stream().wait_stream(side)
    assert torch.equal(x.cpu(), VALUES)


def test_a_round_trip_through_pinned_memory_needs_no_host_wait():
    there = VALUES.to("sim").to("cpu", non_blocking=True)
    assert torch.equal(there.to("sim", non_blocking=True).cpu(), VALUES)


def test_a_dropped_pinned_source_outlives_its_copy():
    moved = [torch.full((8,), float(n)).pin_memory().to("sim", non_blocking=True) for n in range(20)]
    assert [x[0].item() for x in moved] == list(range(20))


def test_a_freed_device_source_is_not_poisoned_under_its_download():
    y = VALUES.to("sim").to("cpu", non_blocking=True)
    torch.zeros(8, device="sim")
    torch.sim.synchronize()
    assert torch.equal(y, VALUES)


def test_a_copy_between_devices_is_ordered_on_both_and_the_host_does_not_wait():
    with busy("sim:0"), busy("sim:1"):
        y = (VALUES.to("sim:0", non_blocking=True) * 2).to("sim:1") + 1
    assert torch.equal(y.cpu(), VALUES * 2 + 1)


def test_polling_says_no_at_first_and_then_finishes_the_work():
    y = VALUES.to("sim").to("cpu", non_blocking=True)
    event = torch.sim.current_stream().record_event()
    assert [event.query() for _ in range(4)] == [False, False, True, True]
    assert torch.equal(y, VALUES)


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x + 1, 0),
        (lambda x: x[torch.zeros(2, dtype=torch.long, device="sim")], 0),
        (lambda x: x.to("sim:1"), 0),
        (lambda x: x.sum().item(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.to_sparse(), 1),
        (lambda x: x[x > 2], 1),
        (lambda x: x[torch.tensor([1])], 1),
        (lambda x: x.__setitem__(x > 0, x * 2), 1),
        (lambda x: x.__setitem__(x > 2, 0), 0),
        (lambda x: torch.empty(8).copy_(x, non_blocking=True), 1),
    ],
)
def test_the_host_waits_where_it_would_on_cuda(action, waits):
    x = VALUES.to("sim")
    assert counted(lambda: action(x))["host_waits"] == waits


def test_counters_tell_copies_apart():
    def copies():
        with torch.sim.stream(torch.sim.Stream()):
            VALUES.pin_memory().to("sim", non_blocking=True).to("sim:1").cpu()

    seen = counted(copies)
    expected = {"h2d": 1, "d2d": 1, "d2h": 1, "bytes": 96, "pageable": 1, "side_copies": 2, "kernels": 0}
    assert {key: seen[key] for key in expected} == expected


def test_foreach_copy_is_one_kernel_for_one_dtype():
    sources = [torch.arange(n + 1, device="sim") for n in range(5)]
    targets = [torch.empty_like(source) for source in sources]
    assert counted(lambda: torch._foreach_copy_(targets, sources))["kernels"] == 1
    assert all(map(torch.equal, targets, sources))
    targets[0] = targets[0].int()
    assert counted(lambda: torch._foreach_copy_(targets, sources))["kernels"] == 5


def test_busy_fails_a_block_that_waits():
    with pytest.raises(AssertionError, match="waited"), busy():
        VALUES.to("sim")


def test_busy_holds_back_another_thread():
    with busy():
        event = torch.sim.current_stream().record_event()
        waiter = threading.Thread(target=event.synchronize)
        waiter.start()
        waiter.join(0.05)
        assert waiter.is_alive()
        assert not any(event.query() for _ in range(10))
    waiter.join()
    assert event.query()


@pytest.mark.parametrize("fault", [Fault.DEVICE_ALLOCATION, Fault.PINNED_ALLOCATION, Fault.COPY])
def test_an_injected_fault_fires_once(fault):
    with failing(fault, nth=2) as fired:
        VALUES.pin_memory().to("sim")
        assert not fired()
        with pytest.raises(RuntimeError, match="injected"):
            VALUES.pin_memory().to("sim")
        VALUES.pin_memory().to("sim")
    assert fired()
