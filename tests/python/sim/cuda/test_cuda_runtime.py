"""Memory, streams and time under torch's own allocators and copy code."""

import ctypes
import os
import resource
import signal

import pytest
import torch

from torchferry import _sim, sim
from torchferry.sim._testing import busy

pytestmark = pytest.mark.cuda


def counted(action):
    before = sim.counters()
    action()
    return {key: value - before[key] for key, value in sim.counters().items()}


@pytest.mark.ferry_races
def test_copies_run_late():
    pinned, pageable = torch.ones(8).pin_memory(), torch.ones(8)
    late, early = pinned.cuda(non_blocking=True), pageable.cuda(non_blocking=True)
    pinned.zero_(), pageable.zero_()
    assert not late.cpu().any() and early.cpu().all()
    pinned.copy_(early, non_blocking=True)
    assert not pinned.any()
    torch.cuda.synchronize()
    assert pinned.all()


def test_reused_memory_is_poisoned():
    address = torch.ones(8, device="cuda").data_ptr()
    again = torch.empty(8, device="cuda")
    assert again.data_ptr() == address and again.isnan().all()


def test_the_allocators_polls_hide_no_race():
    side = torch.cuda.Stream()
    with pytest.raises(sim.RaceError, match="early-read"), sim.check():
        early = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
        for _ in range(20):
            with torch.cuda.stream(side):
                batch = torch.ones(8).pin_memory().cuda(non_blocking=True)
            batch.record_stream(torch.cuda.current_stream())
        early.sum()


@pytest.mark.parametrize("make", [torch.Event, torch.cuda.Event])
def test_the_programs_polls_finish_the_work(make):
    result, event = torch.ones(8, device="cuda").to("cpu", non_blocking=True), make()
    event.record()
    assert [event.query() for _ in range(3)] == [False, False, True]
    assert result.all()


def test_memory_with_a_recorded_stream_grows_with_the_hosts_lead():
    def loop(wait):
        for _ in range(6):
            block = torch.empty(16 << 20, dtype=torch.uint8, device="cuda")
            with torch.cuda.stream(side):
                sim.work(1)
            block.record_stream(side)
            del block
            if wait:
                side.synchronize()

    side = torch.cuda.Stream()
    for wait, allocations in ((True, 1), (False, 6)):
        torch.cuda.empty_cache()
        assert counted(lambda: loop(wait))["device_allocs"] == allocations  # noqa: B023


def test_memory_runs_out():
    sim.set_memory_limit(64 << 20, "cuda:3")
    try:
        assert torch.cuda.mem_get_info(3)[1] == 64 << 20
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(65 << 20, dtype=torch.uint8, device="cuda:3")
    finally:
        sim.set_memory_limit(None)


def test_registered_memory_is_checked():
    host, cudart = torch.zeros(1 << 14), torch.cuda.cudart()
    assert cudart.cudaHostRegister(host.data_ptr(), host.nbytes, 0) == 0 and host.is_pinned()
    with pytest.raises(sim.RaceError, match="early-read"), sim.check():
        host.copy_(torch.ones_like(host, device="cuda"), non_blocking=True)
        host[5000].item()
    assert cudart.cudaHostUnregister(host.data_ptr()) == 0
    assert host.all() and not host.is_pinned()


def test_the_host_cannot_read_device_memory():
    address = torch.ones(4, device="cuda").data_ptr()
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(address, 4)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


def test_events_measure_the_virtual_clock():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    sim.work(2)
    torch.cuda._sleep(3_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) == pytest.approx(5)


def test_counters_and_slow_copies():
    with sim.check() as report:
        seen = counted(lambda: torch.ones(8).cuda().neg().to("cuda:1").cpu())
    expected = {"h2d": 1, "d2d": 1, "d2h": 1, "bytes": 96, "pageable": 2, "kernels": 1, "host_waits": 2}
    assert {key: seen[key] for key in expected} == expected
    assert {slow.kind: slow.count for slow in report.slow} == {"blocking-copy": 2, "pageable-copy": 2}


def test_host_only_mode_counts_calls_and_moves_nothing():
    x = torch.ones(8, device="cuda")
    _sim.set_host_only(True)
    try:
        seen = counted(lambda: x.mul_(2).copy_(torch.zeros(8)))
    finally:
        _sim.set_host_only(False)
    assert (seen["kernels"], seen["h2d"]) == (1, 1)
    assert (x + 1).tolist() == [2] * 8


def test_a_held_stream_does_not_finish():
    with busy():
        assert not any(torch.cuda.current_stream().query() for _ in range(10))
