"""`prefetch`, mostly with a source that is run ahead. test_prefetch_in_step.py has the default."""

import collections
import contextlib
import dataclasses
import enum
import gc
import itertools
import threading
import time

import pytest
import torch
from helpers import DEVICE, allocated, assert_holds, eventually, mixed, numbers, refilled
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore:torchferry cannot take a snapshot")
both_ways = pytest.mark.parametrize("thread", [True, False])
every_way = pytest.mark.parametrize("thread", [None, True, False])


class Watched:
    """An endless source that knows how far it was pulled and whether it was closed."""

    def __init__(self):
        self.pulled, self.closed = 0, threading.Event()

    def __iter__(self):
        try:
            for self.pulled in itertools.count(1):
                yield numbers()
        finally:
            self.closed.set()


@both_ways
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_source_may_refill_its_tensors(thread, device):
    batches = list(ferry.prefetch(refilled(5), device, thread=thread))
    assert len(batches) == 5
    for seed, batch in enumerate(batches):
        assert_holds(batch, seed, device)


@both_ways
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_a_source_may_refill_its_containers_and_device_buffers(thread, device):
    def source():
        batch = {"names": [], "x": torch.zeros(3, device=DEVICE)}
        for step in range(5):
            batch["names"][:], batch["step"] = [str(step)], step
            batch["x"].fill_(step)
            yield batch

    batches = ferry.prefetch(source(), device, thread=thread)
    seen = [(batch["names"], batch["step"], batch["x"][0].item()) for batch in list(batches)]
    assert seen == [([str(step)], step, step) for step in range(5)]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_with_workers_gives_whole_epochs_after_a_broken_one(persistent):
    loader = DataLoader(TensorDataset(numbers(40)), batch_size=4, num_workers=2, persistent_workers=persistent)
    batches = ferry.prefetch(loader, DEVICE, thread=True)
    stale = iter(batches)
    next(stale)
    for _ in range(2):
        assert torch.equal(torch.cat([x for (x,) in batches]).cpu(), numbers(40))
    with pytest.raises(RuntimeError, match="iterated again"):
        next(stale)


def test_it_forwards_what_is_safe_and_nothing_else():
    class Loader(DataLoader):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def state_dict(self):
            return {}

    loader = Loader(TensorDataset(numbers()), batch_size=2)
    batches = ferry.prefetch(loader, DEVICE)
    batches.set_epoch(3)
    assert (len(batches), loader.epoch) == (3, 3)
    assert all(
        getattr(batches, name) is getattr(loader, name)
        for name in ("dataset", "sampler", "batch_sampler", "batch_size")
    )
    assert not hasattr(batches, "state_dict") and not hasattr(batches, "num_workers")
    with pytest.raises(AttributeError, match="on the prefetcher's source"):
        batches.collate_fn = list
    bare = ferry.prefetch(refilled(1), DEVICE)
    assert not hasattr(bare, "__len__") and not hasattr(bare, "set_epoch")


@both_ways
def test_it_stays_depth_ahead(thread):
    source = Watched()
    batches = iter(ferry.prefetch(source, DEVICE, depth=3, thread=thread))
    next(batches)
    eventually(lambda: source.pulled == 4)
    batches.close()
    assert source.pulled == 4 and source.closed.is_set()
    assert list(batches) == []


@both_ways
def test_errors_arrive_in_their_place(thread):
    def failing():
        yield from refilled(2)
        raise KeyError("bad sample")

    cycle = []
    cycle.append(cycle)
    for source, error in ((failing(), KeyError), ([mixed(0), mixed(1), cycle], ValueError)):
        batches = iter(ferry.prefetch(source, DEVICE, depth=4, thread=thread))
        assert_holds(next(batches), 0)
        assert_holds(next(batches), 1)
        with pytest.raises(error):
            next(batches)
        assert list(batches) == []


def test_an_interrupt_on_the_callers_thread_does_not_wait_its_turn():
    def source():
        yield numbers()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(iter(ferry.prefetch(source(), DEVICE, thread=False)))


@every_way
def test_break_closes_the_source_and_frees_the_batches(thread):
    before, source = allocated(), Watched()
    batches = ferry.prefetch(source, DEVICE, thread=thread)
    for _ in map(len, batches):
        break
    assert source.closed.wait(20)
    assert allocated() == before


def test_break_does_not_wait_for_a_stuck_source():
    stuck, resume, pulls = threading.Event(), threading.Event(), []

    def source():
        yield numbers()
        stuck.set()
        while True:
            pulls.append(resume.wait(60))
            yield numbers()

    batches = ferry.prefetch(source(), DEVICE, thread=True)
    for _ in batches:
        assert stuck.wait(20)
        break
    resume.set()
    batches.close()
    assert pulls == [True]


def test_the_thread_has_the_callers_modes_and_stream_and_own_to_has_the_consumers_thread():
    class Witness:
        def to(self, device):
            return threading.get_ident()

    def source():
        yield threading.get_ident(), torch.is_grad_enabled(), torch.sim.current_stream(), Witness(), numbers()

    stream = torch.sim.Stream(DEVICE)
    with torch.inference_mode(), torch.sim.stream(stream):
        ((puller, grad, its_stream, mover, tensor),) = ferry.prefetch(source(), DEVICE, thread=True)
    assert puller != mover == threading.get_ident()
    assert (grad, its_stream, tensor.is_inference()) == (False, stream, True)


def test_without_a_thread_random_numbers_are_reproducible():
    def run():
        torch.manual_seed(0)
        source = (torch.rand(1) for _ in range(6))
        return [(x.item(), torch.rand(1).item()) for x in ferry.prefetch(source, DEVICE, thread=False)]

    assert run() == run()


@every_way
def test_stats_charge_a_slow_source_to_the_source(thread):
    def slow():
        for _ in range(3):
            time.sleep(0.1)
            yield numbers()

    batches = ferry.prefetch(slow(), DEVICE, thread=thread)
    assert len(list(batches)) == batches.stats().batches == 3
    assert batches.stats().source_wait > batches.stats().copy_wait > 0


def test_bad_arguments_are_refused_at_the_call():
    for source, arguments, error in (
        ([], {"depth": 0}, ValueError),
        ([], {"depth": 1.5}, TypeError),
        ([], {"dtype": torch.int8}, ValueError),
        (3, {}, TypeError),
    ):
        with pytest.raises(error):
            ferry.prefetch(source, DEVICE, **arguments)


def test_mappings_without_tensors_are_snapshotted_and_enums_are_not():
    @dataclasses.dataclass(eq=False)
    class Size:
        side: int

    class Sizes(Size, enum.Enum):
        SMALL = 1

    def source():
        batch = collections.ChainMap({"size": Sizes.SMALL})
        for batch["step"] in range(4):
            yield batch

    batches = list(ferry.prefetch(source(), DEVICE, thread=True))
    assert [(batch["step"], batch["size"]) for batch in batches] == [(step, Sizes.SMALL) for step in range(4)]


def test_an_epoch_in_a_cycle_with_its_source_is_collected():
    class Owner:
        def source(self):
            yield from watched

    watched, owner = Watched(), Owner()
    owner.batches = iter(ferry.prefetch(owner.source(), DEVICE, thread=True))
    next(owner.batches)
    del owner
    eventually(lambda: gc.collect() >= 0 and watched.closed.is_set())


@every_way
def test_a_stray_stop_iteration_does_not_pass_for_the_end(thread):
    class Stops:
        def to(self, device):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ferry.prefetch([Stops()], DEVICE, thread=thread))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_plain_path_results_are_handed_to_the_consumers_stream(mode):
    rows = [torch.nested.nested_tensor([numbers(2, seed), numbers(3)], layout=torch.jagged) for seed in range(6)]
    source = [(jagged, numbers(3, seed).to("sim:2")) for seed, jagged in enumerate(rows)]
    with ferry.sim.check():
        with mode(), torch.sim.device(DEVICE):
            batches = iter(ferry.prefetch(source, "sim", thread=True))
        with torch.sim.stream(torch.sim.Stream(DEVICE)):
            firsts = [jagged.values()[0] + dense[0] for jagged, dense in batches]
            assert torch.stack(firsts).tolist() == [2 * seed for seed in range(6)]
