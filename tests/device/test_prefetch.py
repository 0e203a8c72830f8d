import gc
import threading

import pytest
import torch
from batches import Reader, assert_arrived, assert_values, both_layouts, every_size, make, overwrite, pinned, placed
from torch.utils.data import DataLoader

import torchferry as ferry

every_way = pytest.mark.parametrize("thread", [None, True, False], ids=["in step", "thread", "inline"])


@every_way
@pytest.mark.parametrize("kind", ["many", "large", "large-pinned"])
def test_the_source_may_refill_its_buffers(machine, device, kind, thread):
    batches, buffers, refilled = [make(kind) for _ in range(4)], make(kind), threading.Event()

    def refilling():
        for values in batches:
            overwrite(buffers, values)
            if values is not batches[0]:
                refilled.set()
            yield buffers

    with machine.slow_link(may_wait=True):
        epoch = iter(ferry.prefetch(refilling(), device, thread=thread))
        taken = [] if thread else [next(epoch)]
        refilled.wait(0.2)  # it need not happen: the thread may be waiting for the link
    for moved, values in zip([*taken, *epoch], batches, strict=True):
        assert_arrived(moved, values, device)


@every_way
@every_size
def test_each_batch_is_ordered_on_the_stream_that_takes_it(machine, device, kind, thread):
    batches, readers = [make(kind) for _ in range(3)], []
    with machine.slow_link():
        epoch = iter(ferry.prefetch(batches, device, thread=thread))
        for _ in batches:
            with machine.on_new_stream():
                readers.append(Reader(next(epoch)))
    for reader, values in zip(readers, batches, strict=True):
        reader.assert_saw(values)


@every_way
def test_the_loop_does_not_wait_for_compute(machine, device, thread):
    batches = [make() for _ in range(4)]
    loader = ferry.prefetch(batches, device, thread=thread)
    machine.warm_up(lambda: list(loader))
    with machine.busy():
        taken = list(loader)
    for moved, values in zip(taken, batches, strict=True):
        assert_arrived(moved, values, device)


@every_size
@both_layouts
def test_later_batches_do_not_overwrite_one_that_queued_work_reads(machine, device, kind, packed):
    batches = [make(kind) for _ in range(8)]
    with machine.busy():
        readers = list(map(Reader, ferry.prefetch(batches, device, packed=packed)))
        for stream in machine.engine_streams:
            stream.synchronize()
    for reader, values in zip(readers, batches, strict=True):
        reader.assert_saw(values)


def test_it_runs_ahead_of_a_busy_device_as_far_as_its_depth(machine, device):
    pulls, values = threading.Semaphore(0), make("few")

    def source():
        while True:
            pulls.release()
            yield values

    with machine.busy():
        epoch = iter(ferry.prefetch(source(), device, depth=3, thread=True))
        first = next(epoch)
        assert all(pulls.acquire(timeout=10) for _ in range(1 + 3))
        assert not pulls.acquire(timeout=0.1)
    assert_values(first, values)


@every_way
def test_a_source_on_the_device_is_downloaded_after_its_queued_work(machine, device, thread):
    batches = [make() for _ in range(3)]
    residents, buffers = [placed(values, device) for values in batches], placed(make(), device)

    def refilling():
        for resident in residents:
            overwrite(buffers, resident)
            yield buffers

    with machine.on_new_stream():
        taken = list(ferry.prefetch(refilling(), "cpu", thread=thread))
    for moved, values in zip(taken, batches, strict=True):
        assert_arrived(moved, values, "cpu")


@every_way
def test_an_error_arrives_after_the_batches_before_it(device, thread):
    values = make()

    def source():
        yield values
        raise LookupError("no such sample")

    epoch = iter(ferry.prefetch(source(), device, thread=thread))
    assert_arrived(next(epoch), values, device)
    with pytest.raises(LookupError, match="no such sample"):
        next(epoch)


def test_the_device_and_the_options_are_fixed_at_the_call(machine, device, peer):
    image, name = torch.rand(9), torch.arange(3)
    with machine.module.device(peer):
        loader = ferry.prefetch([{"x": image, "name": name}], device.type, dtype=torch.half, skip_keys=["name"])
    (moved,) = loader
    assert_arrived([moved["x"]], [image.half()], peer)
    assert moved["name"].is_cpu


@pytest.mark.counts_memory
def test_abandoned_epochs_give_their_memory_back(machine, device):
    gc.collect()
    before = machine.module.memory_allocated(device)
    loader = ferry.prefetch([make()] * 10, device)
    for _ in range(5):
        next(iter(loader))
    loader.close()
    assert machine.module.memory_allocated(device) <= before


@every_size
@both_layouts
def test_batches_from_workers_are_ordered_on_the_stream_that_takes_them(machine, device, kind, packed):
    batches, readers = [make(kind) for _ in range(6)], []
    epoch = iter(ferry.prefetch(DataLoader(batches, None, num_workers=1), device, packed=packed))
    with machine.slow_link():
        for _ in batches:
            with machine.on_new_stream():
                readers.append(Reader(next(epoch)))
    for reader, values in zip(readers, batches, strict=True):
        reader.assert_saw(values)


@pytest.mark.parametrize("kind", ["few", "large"])
def test_a_coming_batch_of_a_list_may_be_downloaded_into(machine, device, kind):
    values, buffers = make(kind), pinned(make(kind))
    resident, epoch = placed(values, device), iter(ferry.prefetch([[], buffers], device))
    next(epoch)
    with machine.busy(may_wait=True):
        overwrite(buffers, resident)
        moved = next(epoch)
    assert_arrived(moved, values, device)
