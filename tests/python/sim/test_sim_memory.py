import pytest
import torch

from torchferry import sim

MIB = 1 << 20


def block(nbytes=MIB, device="sim"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def test_fresh_and_reused_memory_is_poisoned():
    address = torch.zeros(64, device="sim").data_ptr()
    reused = torch.empty(64, device="sim")
    assert reused.data_ptr() == address
    assert address % 512 == 0
    assert reused.isnan().all()
    assert torch.empty(64, pin_memory=True).isnan().all()


def test_a_block_stays_in_its_streams_pool():
    address = block().data_ptr()
    with torch.sim.stream(torch.sim.Stream()):
        assert block().data_ptr() != address
    assert block().data_ptr() == address


def test_record_stream_delays_reuse_until_that_stream_has_finished():
    side, x = torch.sim.Stream(), block()
    address = x.data_ptr()
    with torch.sim.stream(side):
        sim.work(1)
    x.record_stream(side)
    del x
    other = block()
    assert other.data_ptr() != address
    side.synchronize()
    assert block().data_ptr() == address


def test_memory_stays_flat_in_a_loop_that_never_waits():
    side, main = torch.sim.Stream(), torch.sim.current_stream()
    seen = []
    for _ in range(200):
        with torch.sim.stream(side):
            x = torch.ones(1000).pin_memory().to("sim", non_blocking=True)
        main.wait_stream(side)
        x.record_stream(main)
        x.add_(1)
        seen.append((sim.counters()["device_bytes"], sim.counters()["pinned_bytes"]))
    assert seen[-1] == seen[20]


def test_statistics_follow_allocations():
    before = torch.sim.memory_allocated()
    torch.sim.reset_peak_memory_stats()
    x = block(1000)
    assert torch.sim.memory_allocated() == before + 1024
    del x
    assert (torch.sim.memory_allocated(), torch.sim.max_memory_allocated()) == (before, before + 1024)
    reserved = torch.sim.memory_reserved()
    torch.sim.empty_cache()
    assert torch.sim.memory_reserved() == reserved - 1024
    free, total = torch.accelerator.get_memory_info()
    assert (free, total) == torch.sim.mem_get_info() == (total - reserved + 1024, 16 << 30)


def test_the_limit_releases_the_cache_before_it_raises():
    sim.set_memory_limit(torch.sim.memory_reserved(1) + 3 * MIB, "sim:1")
    block(2 * MIB, "sim:1")
    kept = block(3 * MIB, "sim:1")
    with pytest.raises(torch.OutOfMemoryError, match="sim:1 is out of memory"):
        block(512, "sim:1")
    block(4 * MIB, "sim:0")
    del kept
    block(512, "sim:1")


def test_the_pinned_limit():
    sim.set_pinned_limit(sim.counters()["pinned_bytes"])
    with pytest.raises(torch.OutOfMemoryError, match="pinned"):
        torch.empty(32 * MIB + 1, pin_memory=True)


def test_a_slice_of_pinned_memory_is_pinned():
    pinned = torch.zeros(100).pin_memory()
    assert torch.from_numpy(pinned.numpy()[50:]).is_pinned()
    assert not torch.zeros(100).is_pinned()


def test_resizing_keeps_values_that_are_still_on_their_way():
    x = torch.arange(4.0).to("sim", non_blocking=True)
    assert x.resize_(4096)[:4].tolist() == [0, 1, 2, 3]
    x.untyped_storage().resize_(0)
    assert x.untyped_storage().nbytes() == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: torch.ones(1, device="sim:9"), RuntimeError, "no device sim:9"),
        (lambda: torch.sim.set_device("cpu"), ValueError, "Expected a sim device"),
        (lambda: sim.enable(devices=0), ValueError, "devices must be"),
        (lambda: sim.set_memory_limit(-1), ValueError, "number of bytes"),
        (lambda: sim.configure(bandwidth=0), ValueError, "bandwidth"),
        (lambda: sim.configure(latency=float("nan")), ValueError, "latency"),
        (lambda: sim.work(-1), ValueError, "milliseconds"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
