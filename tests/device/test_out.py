"""Transfers into existing tensors, and into pinned results."""

import pytest
import torch
from batches import LARGE, Reader, assert_values, every_size, every_upload, make, pinned, placed

import torchferry as ferry


@every_upload
def test_an_upload_fills_out_after_its_readers_and_does_not_wait_for_them(machine, device, kind):
    first, second = make(kind), make(kind)
    static = placed(first, device)
    addresses = [tensor.data_ptr() for tensor in static]
    machine.warm_up(lambda: (ferry.to(first, device, out=static), Reader(static)))
    with machine.busy():
        reader = Reader(static)
        assert ferry.to(second, device, out=static) is static
    reader.assert_saw(first)
    assert_values(static, second)
    assert addresses == [tensor.data_ptr() for tensor in static]


@every_size
@pytest.mark.parametrize("pin", [list, pinned])
def test_a_download_fills_out_after_its_readers_and_is_final(machine, device, kind, pin):
    first, second = make(kind), make(kind)
    host, resident = pin([tensor.clone() for tensor in first]), placed(second, device)
    earlier = [tensor.to(device, non_blocking=True) for tensor in host]
    ferry.to(resident, "cpu", out=host)
    assert_values(host, second)
    assert_values(earlier, first)


def test_the_host_refills_a_pinned_out_after_the_uploads_that_read_it(machine, device):
    batches, buffer, moved = [torch.rand(LARGE) for _ in range(3)], torch.empty(LARGE).pin_memory(), []
    with machine.busy(may_wait=True):
        for batch in batches:
            moved.append(ferry.to(ferry.to(batch, "cpu", out=buffer), device, non_blocking=True))
    assert_values(moved, batches)


def test_out_is_filled_from_the_same_device_and_from_another(device, peer):
    for source in (device, peer):
        values, static = make(), placed(make(), device)
        ferry.to(placed(values, source), device, out=static)
        assert_values(static, values)


@pytest.mark.only_on("sim", "standin")
def test_a_thousand_tensors_reach_out_in_one_copy(machine, device):
    values = [torch.rand(index % 9 + 1) for index in range(1000)]
    static = ferry.to(values, device)
    with machine.counting() as calls:
        ferry.to(values, device, out=static)
    assert calls["h2d"] == 1 and calls["d2d"] + calls["kernels"] <= 16 and calls["host_waits"] == 0


def written_by_a_sink(batch, **options):
    written = []
    with ferry.Sink(written.append, **options) as sink:
        sink.put(batch)
    return written[0]


DOWNLOADS = {
    "to": lambda batch, **options: ferry.to(batch, "cpu", **options),
    "packed": lambda batch, **options: ferry.to(batch, "cpu", packed=True, **options),
    "to_async": lambda batch, **options: ferry.to_async(batch, "cpu", **options).result(),
    "Sink": written_by_a_sink,
}


@every_size
@pytest.mark.parametrize("way", DOWNLOADS)
def test_pinned_results_are_final(device, kind, way):
    values = [*make(kind), torch.rand(3), torch.rand(3)]
    sources = [*placed(values[:-2], device), values[-2].to(device).requires_grad_(), values[-1]]
    got = DOWNLOADS[way](sources, pin_memory=True)
    assert_values(got, values)
    assert all(tensor.is_pinned() for tensor in got)


@pytest.mark.parametrize("way", DOWNLOADS)
def test_a_large_download_into_pinned_memory_needs_no_staging(device, small_staging, way):
    values = [torch.rand(LARGE)]
    resident, before = placed(values, device), ferry.stats()
    assert_values(DOWNLOADS[way](resident, pin_memory=True), values)
    assert ferry.stats().copies - before.copies == 1 and ferry.stats().staging_bytes == 0


@pytest.mark.parametrize("kind", ["few", "large"])
def test_a_download_into_a_pinned_out_follows_its_readers_on_another_device(machine, device, peer, kind):
    old, new = make(kind), make(kind)
    relay, resident = [tensor.pin_memory() for tensor in old], placed(new, peer)
    with machine.busy(may_wait=True):
        earlier = [tensor.to(device, non_blocking=True) for tensor in relay]
        ferry.to(resident, "cpu", out=relay)
    assert_values([*earlier, *relay], [*old, *new])
