"""Failures, threads and leaks."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import itertools
import sys

import pytest
import torch
from corpus import Columns, Crate, Named
from helpers import DEVICE, LARGE, allocated, assert_holds, eventually, mixed, numbers, refilled

import torchferry as ferry
from torchferry.sim._testing import Fault, failing


def sunk(batch):
    written = []
    with ferry.Sink(written.append) as sink:
        sink.put(batch)
    return written[0]


def second_of_epoch(batch, **options):
    return list(ferry.prefetch([batch, batch], DEVICE, **options))[1]


# name: (where the batch starts, the transfer)
TRANSFERS = {
    "upload": ("cpu", lambda batch: ferry.to(batch, DEVICE)),
    "pinned upload": ("pinned", lambda batch: ferry.to(batch, DEVICE, packed=True)),
    "download": (DEVICE, lambda batch: ferry.to(batch, "cpu")),
    "peer": ("sim:2", lambda batch: ferry.to(batch, DEVICE)),
    "async upload": ("cpu", lambda batch: ferry.to_async(batch, DEVICE).result()),
    "async download": (DEVICE, lambda batch: ferry.to_async(batch, "cpu").result()),
    "prefetch on a thread": ("cpu", lambda batch: second_of_epoch(batch, thread=True)),
    "prefetch without a thread": ("pinned", lambda batch: second_of_epoch(batch, thread=False)),
    "sink": (DEVICE, sunk),
}


@pytest.mark.parametrize("fault", Fault.__members__.values(), ids=Fault.__members__)
@pytest.mark.parametrize(("start", "transfer"), TRANSFERS.values(), ids=TRANSFERS)
def test_a_failure_at_each_step_is_reported_and_survived(start, transfer, fault):
    pin = torch.Tensor.pin_memory
    batch = torch.utils._pytree.tree_map(pin if start == "pinned" else lambda tensor: tensor.to(start), mixed(4))
    before = allocated()
    try:
        for nth in itertools.count(1):
            ferry.set_staging_limit((2 << 20) + nth)  # empties the pool, and cuts the image into five pieces
            with failing(fault, nth) as fired:
                try:
                    outcome = transfer(batch)
                except RuntimeError as error:
                    outcome = error
            if isinstance(outcome, RuntimeError):
                assert isinstance(outcome, torch.OutOfMemoryError) == ("ALLOCATION" in fault.name)
                assert fired() and "(at batch[" in str(outcome)
            else:  # the engine may do without a block of memory, but not without a copy
                assert not (fired() and fault.name == "COPY")
                assert_holds(outcome, 4)
            del outcome
            eventually(lambda: allocated() == before)
            assert_holds(batch, 4)
            assert_holds(transfer(batch), 4)
            if not fired():
                break
    finally:
        ferry.set_staging_limit(128 << 20)
    takes_such_a_step = (start, fault) != ("sim:2", Fault.PINNED_ALLOCATION)  # nothing is staged between devices
    assert (nth > 1) == takes_such_a_step


@pytest.mark.parametrize("fault", Fault.__members__.values(), ids=Fault.__members__)
def test_an_early_copy_that_fails_is_made_again_when_its_batch_is_taken(fault):
    before = allocated()
    try:
        for nth in itertools.count(1):
            ferry.set_staging_limit((2 << 20) + nth)
            with failing(fault, nth) as fired:
                _, batch = ferry.prefetch([None, mixed(4)], DEVICE)
            assert_holds(batch, 4)
            del batch
            eventually(lambda: allocated() == before)
            if not fired():
                break
    finally:
        ferry.set_staging_limit(128 << 20)
    assert nth > 1


def test_running_out_of_memory_names_the_leaf():
    torch.sim.empty_cache()
    ferry.sim.set_memory_limit(torch.sim.memory_reserved("sim:3") + (8 << 20), "sim:3")
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"batch\['targets'\]\[1\]\.x"):
            ferry.to({"targets": [numbers(), Named(torch.empty(20 * LARGE * 4))]}, "sim:3")
        assert_holds(ferry.to(mixed(1), "sim:3"), 1)
    finally:
        ferry.sim.set_memory_limit(None, "sim:3")


@pytest.mark.parametrize("limit", [1 << 20, 128 << 20])
def test_eight_threads_share_devices_streams_and_staging(limit):
    def work(index):
        device = torch.device("sim", index % 3)
        stream = torch.sim.Stream(device) if index >= 4 else torch.sim.current_stream(device)
        with torch.sim.stream(stream), ferry.Sink(assert_holds) as sink:
            for seed, batch in enumerate(ferry.prefetch(refilled(6), device)):
                host = ferry.to_async(ferry.to(batch, "sim:3"), "cpu").result()
                assert_holds(ferry.to(ferry.to(host, device), "cpu"), seed)
                assert ferry.to(numbers(3, seed), device)[0].item() == seed
                sink.put(batch, seed)
        return seed

    ferry.set_staging_limit(limit)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [5] * 8
        assert ferry.stats().staging_bytes <= limit
    finally:
        ferry.set_staging_limit(128 << 20)


def test_reference_counts_stay_flat():
    @dataclasses.dataclass
    class Sample:
        x: object

    class Boxes(torch.Tensor):
        pass

    class Moves:
        def to(self, device):
            return None

    class Fails:
        def to(self, device):
            raise ZeroDivisionError

    key, leaf, tensor, skip, cycle = f"key {id(Sample)}", object(), numbers(), frozenset(["raw"]), []
    cycle.append(cycle)
    parts = [
        Sample(tensor),
        Named(leaf),
        Crate(tensor, leaf),
        Columns([key], [tensor]),
        tensor.as_subclass(Boxes),
        Moves(),
    ]
    batch = collections.OrderedDict({key: [tensor, leaf], "raw": tensor, "parts": collections.deque(parts)})
    plain, failing_batch, dtypes = {key: (tensor, leaf)}, [tensor, Fails()], {key: torch.half}
    calls = [
        (40_000, lambda: ferry.to(plain, DEVICE)),
        (10_000, lambda: ferry.to(batch, DEVICE, dtype=dtypes, skip_keys=skip)),
        (30_000, lambda: ferry.to(failing_batch, "cpu")),
        (5_000, lambda: ferry.to([tensor, cycle], DEVICE)),
        (5_000, lambda: ferry.to(plain, DEVICE, dtype=torch.int8)),
        (9_000, lambda: ferry.to_async(plain, DEVICE).result()),
        (500, lambda: list(ferry.prefetch([batch], DEVICE))),
        (500, lambda: sunk(batch)),
    ]
    watched = [key, leaf, tensor, skip, cycle, batch, plain, dtypes, DEVICE, torch.half, Sample, Boxes, Fails, *parts]

    def run(share):
        for count, call in calls:
            for _ in range(count // share):
                with contextlib.suppress(ZeroDivisionError, ValueError):
                    call()
        gc.collect()
        return [sys.getrefcount(obj) for obj in watched], sys.getallocatedblocks()

    counts, blocks = run(100)
    later_counts, later_blocks = run(1)
    assert later_counts == counts
    assert later_blocks - blocks < 4500  # the interpreter's method cache keeps up to 4096 names
