"""How far the host may run ahead of the device, and what small and large uploads ask of the driver."""

import threading

import pytest
import torch
from batches import assert_values

import torchferry as ferry

MIB = 1 << 20


def started_on_another_stream(source, device):
    with torch.Stream(device):
        return ferry.to_async(source, device)


UPLOADS = {
    "across streams": lambda sources, device: (started_on_another_stream(one, device).result() for one in sources),
    "to": lambda sources, device: (ferry.to(source, device) for source in sources),
    "to_async": lambda sources, device: (ferry.to_async(source, device).result() for source in sources),
    "prefetch": ferry.prefetch,
}


@pytest.fixture
def growth(machine, device, empty_pools):
    """A function that tells how much more device memory torch has reserved than when its pools were empty."""
    before = machine.module.memory_reserved(device)
    return lambda: machine.module.memory_reserved(device) - before


@pytest.mark.parametrize("way", UPLOADS)
def test_device_memory_does_not_grow_with_the_hosts_lead(machine, growth, way):
    sources = [torch.rand(MIB)] * 60
    with machine.busy(may_wait=True):
        most = max(growth() for _ in UPLOADS[way](sources, machine.device))
    assert most <= 128 * MIB


def test_a_lead_on_one_stream_does_not_hold_up_another(machine, device):
    source = torch.rand(MIB)
    machine.warm_up(lambda: [ferry.to(source, device) for _ in range(30)])
    with machine.on_new_stream(), machine.busy():
        stalled = [ferry.to(source, device) for _ in range(10)]
        with machine.on_new_stream():
            for _ in range(20):
                ferry.to(source, device)
    machine.settle()
    assert_values(stalled[-1:], [source])


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.only_on("sim", "standin")
def test_small_batches_make_no_more_driver_calls_than_a_loop(machine, device, count):
    batch = [torch.rand(64) for _ in range(count)]
    machine.warm_up(lambda: ferry.to(batch, device))
    with machine.counting() as calls:
        for _ in range(160):
            ferry.to(batch, device)
    assert sum(calls[name] for name in ("h2d", "d2d", "kernels", "event_records", "stream_waits")) <= 160 * (
        count + 0.1
    )


def test_staging_is_not_reused_under_copies_that_share_an_event(machine, device, small_staging):
    sources = [torch.rand(3000) for _ in range(40)]
    with machine.busy():
        moved = [ferry.to(source, device) for source in sources]
    assert_values(moved, sources)


def test_a_tensor_of_a_few_mebibytes_crosses_in_several_copies(device):
    source, before = torch.rand(MIB), ferry.stats().copies
    assert_values([ferry.to(source, device)], [source])
    assert ferry.stats().copies - before == 4


def test_threads_that_upload_at_once_leave_staging_for_the_side_stream(machine, device):
    small, large = torch.rand(200, 2, 200)[:, 0].T, torch.rand(MIB)
    barrier = threading.Barrier(16)
    threads = [threading.Thread(target=lambda: (barrier.wait(), ferry.to(small, device))) for _ in range(16)]
    machine.warm_up(lambda: ferry.to([small, torch.rand(16 * MIB)], device))
    # How many results are alive at once, and on which stream, differs between attempts.
    machine.warm_up(
        lambda: [move(small, device) for move in (ferry.to, ferry.to_async) for _ in range(2 * len(threads))]
    )
    with machine.busy():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        moved = ferry.to(large, device)
    assert_values([moved], [large])
