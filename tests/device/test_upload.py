import pytest
import torch
from batches import (
    LARGE,
    Reader,
    assert_arrived,
    assert_values,
    both_layouts,
    cloned,
    every_upload,
    make,
    overwrite,
    pinned,
    placed,
)

import torchferry as ferry


@every_upload
@both_layouts
def test_a_result_is_ordered_on_the_callers_stream(machine, device, kind, packed):
    values = make(kind)
    with machine.on_new_stream(), machine.slow_link(may_wait=kind == "large-pinned"):
        moved = ferry.to(values, device, packed=packed)
        reader = Reader(moved)
    reader.assert_saw(values)
    assert {tensor.device for tensor in moved} == {device}


@every_upload
@pytest.mark.parametrize("non_blocking", [None, False])
def test_sources_may_be_overwritten_on_return(machine, device, kind, non_blocking):
    sources, others = make(kind), make(kind)
    values = cloned(sources)
    with machine.busy(may_wait=True), machine.slow_link(may_wait=True):
        moved = ferry.to(sources, device, non_blocking=non_blocking)
        overwrite(sources, others)
    assert_arrived(moved, values, device)


@every_upload
def test_an_upload_does_not_wait_for_compute(machine, device, kind):
    values = make(kind)
    machine.warm_up(lambda: ferry.to(values, device))
    with machine.busy():
        moved = ferry.to(values, device)
    assert_arrived(moved, values, device)


@pytest.mark.parametrize("kind", ["many", "large", "large-pinned"])
@both_layouts
def test_memory_is_not_reused_while_queued_work_reads_it(machine, device, kind, packed):
    """Note [Whose pool], in the direction that `record_stream` guards."""
    values, later = make(kind), [make(kind) for _ in range(3)]
    with machine.busy():
        reader = Reader(ferry.to(values, device, packed=packed))
        with machine.on_new_stream():
            for moved, expected in [(ferry.to(batch, device, packed=packed), batch) for batch in later]:
                assert_values(moved, expected)
    reader.assert_saw(values)


@every_upload
def test_an_upload_does_not_take_memory_that_queued_work_reads(machine, device, kind):
    """Note [Whose pool], in the direction that the choice of pool guards."""
    values, later = make(kind), make(kind)
    resident = placed(values, device)
    with machine.busy():
        reader = Reader(resident)
        del resident
        moved = ferry.to(later, device)
        for stream in machine.engine_streams:
            stream.synchronize()
    reader.assert_saw(values)
    assert_values(moved, later)


@pytest.mark.parametrize("kind", ["few", "many", "large"])
def test_the_callers_record_stream_protects_a_result(machine, device, kind):
    values, later = make(kind), make(kind)
    moved, home = ferry.to(values, device), machine.current_stream()
    with machine.on_new_stream() as stream, machine.busy():
        stream.wait_stream(home)
        reader = Reader(moved)
        while moved:
            moved.pop().record_stream(stream)
        with machine.on(home):
            for _ in range(3):
                assert_values(ferry.to(later, device), later)
    reader.assert_saw(values)


@every_upload
def test_a_blocking_upload_is_complete_on_return(machine, device, kind):
    values = make(kind)
    with machine.busy(may_wait=True), machine.slow_link(may_wait=True):
        moved = ferry.to(values, device, non_blocking=False)
        with machine.on_new_stream():
            assert_arrived(moved, values, device)


@pytest.mark.parametrize("kind", ["many-pinned", "large-pinned"])
@pytest.mark.parametrize("non_blocking", [True, False])
def test_an_explicit_non_blocking_reads_pinned_sources_after_queued_work(machine, device, kind, non_blocking):
    sources, values = make(kind), make(kind)
    resident = placed(values, device)
    machine.warm_up(lambda: ferry.to(sources, device, non_blocking=non_blocking))
    with machine.busy(may_wait=not non_blocking):
        overwrite(sources, resident)
        moved = ferry.to(sources, device, non_blocking=non_blocking)
    assert_arrived(moved, values, device)


def test_non_blocking_stages_pageable_sources(machine, device):
    sources, others = make(), make()
    values = cloned(sources)
    machine.warm_up(lambda: ferry.to(sources, device, non_blocking=True))
    with machine.busy():
        moved = ferry.to(sources, device, non_blocking=True)
        overwrite(sources, others)
    assert_arrived(moved, values, device)


def test_an_upload_does_not_queue_behind_one_in_stream_order(machine, device):
    first, second = make("large-pinned"), make("large-pinned")

    def both():
        return ferry.to(first, device, non_blocking=True) + ferry.to(second, device)

    machine.warm_up(both)
    with machine.busy():
        moved = both()
    assert_arrived(moved, first + second, device)


@pytest.mark.counts_memory
def test_running_out_of_memory_names_the_leaf_and_leaves_no_copy_running(machine, device):
    batch = {"fits": pinned([torch.rand(LARGE)]), "huge": torch.empty(256 << 20, dtype=torch.uint8)}
    with machine.memory_left(32 << 20):
        machine.warm_up(lambda: ferry.to(batch["fits"], device))
        with machine.slow_link(may_wait=True):
            with pytest.raises(torch.OutOfMemoryError, match="huge"):
                ferry.to(batch, device)
            upload_stream = machine.engine_streams[0]
            assert any(upload_stream.query() for _ in range(20)), "the pinned source is still being read"
    values = make()
    assert_arrived(ferry.to(values, device), values, device)


READS = {
    "to": ferry.to,
    "to_async": lambda batch, device: ferry.to_async(batch, device).result(),
    "prefetch": lambda batch, device: next(iter(ferry.prefetch([batch], device))),
}
# Torch's pinned allocator knows nothing of a copy into another storage over the same memory.
ALIASES = {"own storage": lambda tensor: tensor, "foreign storage": lambda tensor: torch.from_dlpack(tensor.numpy())}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize(("kind", "copies"), [("one", 1), ("few", 10), ("large", 1)])
def test_a_pinned_source_is_read_after_its_queued_download(machine, device, kind, copies, alias, read):
    """Note [Queued copies of pinned memory]"""
    values = [tensor for _ in range(copies) for tensor in make(kind)]
    resident, parked = placed(values, device), [alias(tensor) for tensor in pinned(map(torch.zeros_like, values))]
    with machine.busy(may_wait=True):
        overwrite(parked, resident)
        moved = read(parked, device)
    assert_arrived(moved, values, device)
