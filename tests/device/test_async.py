import pytest
import torch
from batches import (
    Reader,
    assert_arrived,
    assert_values,
    both_layouts,
    cloned,
    every_size,
    every_upload,
    make,
    overwrite,
    placed,
)

import torchferry as ferry
from torchferry.sim._testing import Fault, failing


@every_size
def test_a_download_returns_at_once_and_follows_queued_work(machine, device, kind):
    values = make(kind)
    resident, newer = placed(make(kind), device), placed(values, device)
    machine.warm_up(lambda: ferry.to_async(resident, "cpu").result())
    with machine.busy():
        overwrite(resident, newer)
        transfer = ferry.to_async(resident, "cpu")
        with pytest.raises(TimeoutError):
            transfer.result(timeout=0.1)
        assert not transfer.done()
    assert_arrived(transfer.result(), values, "cpu")
    assert transfer.done()


@every_size
@both_layouts
def test_a_download_holds_the_values_of_its_call(machine, device, kind, packed):
    values = make(kind)
    resident, newer = placed(values, device), placed(make(kind), device)
    machine.warm_up(lambda: ferry.to_async(resident, "cpu").result())
    with machine.slow_link():
        transfer = ferry.to_async(resident, "cpu", packed=packed)
        overwrite(resident, newer)
        machine.current_stream().synchronize()
    assert_arrived(transfer.result(), values, "cpu")


@every_size
def test_snapshots_outlive_their_sources_and_dropped_neighbours(machine, device, kind):
    batches = [make(kind) for _ in range(4)]
    residents = [placed(values, device) for values in batches]
    with machine.slow_link():
        transfers = []
        for resident in residents:
            ferry.to_async(resident, "cpu")
            transfers.append(ferry.to_async(cloned(resident), "cpu"))
            machine.current_stream().synchronize()
    for transfer, values in zip(transfers, batches, strict=True):
        assert_arrived(transfer.result(), values, "cpu")


@pytest.mark.counts_memory
def test_a_download_without_room_for_a_snapshot_happens_at_once(machine, device):
    values = [torch.rand(6 << 20)]
    resident = placed(values, device)
    with machine.memory_left(0):
        transfer = ferry.to_async(resident, "cpu")
        assert transfer.done()
    assert_arrived(transfer.result(), values, "cpu")


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.only_on("sim")
def test_a_failed_download_keeps_its_snapshot_until_the_copies_end(machine, device, pin_memory):
    resident = placed(make("large"), device)
    with failing(Fault.COPY, nth=2):
        with machine.slow_link():
            transfer = ferry.to_async(resident, "cpu", pin_memory=pin_memory)
            with pytest.raises(TimeoutError):
                transfer.result(timeout=0.3)
        with pytest.raises(RuntimeError, match=r"\[1\]"):
            transfer.result()


@every_upload
def test_an_upload_has_staged_its_sources_without_any_wait(machine, device, kind):
    sources, others = make(kind), make(kind)
    values = cloned(sources)
    machine.warm_up(lambda: ferry.to_async(sources, device).result())
    with machine.busy(), machine.slow_link():
        transfer = ferry.to_async(sources, device)
        overwrite(sources, others)
        assert not transfer.done()
        moved = transfer.result()
    assert_arrived(moved, values, device)


@every_size
def test_an_upload_is_ordered_on_the_stream_that_takes_it(machine, device, kind):
    values = make(kind)
    with machine.slow_link():
        transfer = ferry.to_async(values, device)
        with machine.on_new_stream():
            reader = Reader(transfer.result())
    reader.assert_saw(values)


@every_size
def test_a_repeated_result_is_ordered_on_a_second_stream(machine, device, kind):
    values = make(kind)
    with machine.slow_link():
        transfer = ferry.to_async(values, device)
        first = transfer.result()
        with machine.on_new_stream():
            assert transfer.result() is first
            reader = Reader(first)
    reader.assert_saw(values)


@every_size
@pytest.mark.parametrize("taken_before", [False, True], ids=["first-taker", "second-taker"])
def test_memory_is_not_reused_while_the_takers_stream_reads_it(machine, device, kind, taken_before):
    values, later = make(kind), [make(kind) for _ in range(3)]
    transfer, home = ferry.to_async(values, device), machine.current_stream()
    if taken_before:
        transfer.result()
    with machine.on_new_stream(), machine.busy():
        reader = Reader(transfer.result())
        del transfer
        with machine.on(home):
            kept = []
            for batch in later:
                kept.append(ferry.to_async(batch, device).result())
                assert_values(kept[-1], batch)
    reader.assert_saw(values)


def test_memory_from_another_library_is_not_freed_while_the_takers_stream_reads_it(machine, device):
    values, home = make("large"), machine.current_stream()
    transfer = ferry.to_async([torch.from_dlpack(torch.to_dlpack(one)) for one in placed(values, device)], device)
    with machine.on_new_stream(), machine.busy():
        reader = Reader(transfer.result())
        del transfer
        with machine.on(home):
            later = make("large")
            assert_values(placed(later, device), later)
    reader.assert_saw(values)


def test_leaves_that_were_in_place_are_ordered_on_the_stream_that_takes_them(machine, device):
    values = make("few")
    resident = placed(make("few"), device)
    sources = [tensor.pin_memory() for tensor in values]
    with machine.busy():
        overwrite(resident, sources)
        transfer = ferry.to_async(resident, device)
        with machine.on_new_stream():
            reader = Reader(transfer.result())
    reader.assert_saw(values)
