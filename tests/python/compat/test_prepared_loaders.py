"""Loaders that accelerate has prepared, with `install(prefetch=...)` and beside `prefetch`."""

import dataclasses
import itertools
import pickle
import random
import threading

import numpy
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import DataLoaderShard, prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from helpers import TYPE, eventually
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm
from transformers import BatchEncoding

import torchferry as ferry
from torchferry import compat, sim
from torchferry._loading import handoff

DEVICE = torch.device(TYPE, 0)
pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("error:These batches come", "error:The tensors in")]


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    compat.uninstall()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def with_and_without(run, prefetch=3):
    results = []
    for _ in range(2):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        results.append(run())
        compat.install(prefetch=prefetch)
    return results


def steps(accelerator, loader):
    """What a loop with gradient accumulation and metrics sees."""
    for batch in loader:
        assert batch.device == DEVICE
        with accelerator.accumulate():
            yield accelerator.gather_for_metrics(batch).tolist(), accelerator.sync_gradients


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(23))


@pytest.mark.parametrize("prefetch", [1, 3])
@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(23), 3, shuffle=True, pin_memory=True),
        lambda: DataLoader(range(23), 3, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Stream(), 3),
        lambda: DataLoader(range(2), 3),
    ],
    ids=["pinned", "persistent", "stream", "one batch"],
)
def test_epochs_whole_broken_and_skipped_are_the_same(make, dispatch, prefetch):
    def run():
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(gradient_accumulation_steps=3, dataloader_config=config)
        loader = accelerator.prepare(make())
        broken = list(itertools.islice(steps(accelerator, loader), 3))
        skipped = skip_first_batches(loader, 2 if broken[1:] else 0)
        return broken, list(steps(accelerator, loader)), list(steps(accelerator, skipped))

    plain, prefetched = with_and_without(run, prefetch)
    assert prefetched == plain and plain[2]


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_resumes_at_the_same_batch(dispatch, workers):
    def run():
        config = DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=True)
        loader = Accelerator(dataloader_config=config).prepare(
            DataLoader(range(12), 2, num_workers=workers, pin_memory=True)
        )
        states = [pickle.dumps(loader.state_dict()) for _ in loader]
        rests = []
        for state in (states[0], states[3], states[-1]):
            loader.load_state_dict(pickle.loads(state))
            rests.append([batch.tolist() for batch in loader])
        return rests

    plain, prefetched = with_and_without(run)
    assert prefetched == plain and plain[1] == [[8, 9], [10, 11]]


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()).item(), lambda: torch.rand((), device=DEVICE).item(), random.random, numpy.random.random],
)
def test_random_numbers_are_drawn_in_the_same_order(draw):
    class Augmented(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return draw()

    def run():
        return [(batch.item(), draw()) for batch in Accelerator().prepare(DataLoader(Augmented(), shuffle=True))]

    plain, prefetched = with_and_without(run)
    assert prefetched == plain


def test_a_step_may_change_the_batch_that_accelerate_has_loaded_early():
    def run():
        rows, seen = [torch.zeros(2) for _ in range(5)], []
        for batch in Accelerator().prepare(DataLoader(rows, collate_fn=lambda samples: samples[0])):
            seen.append(batch[0].item())
            rows[len(seen) % 5].numpy()[:] = len(seen)
        return seen

    assert with_and_without(run) == [list(range(5))] * 2


@pytest.mark.parametrize("pin_memory", [False, True])
def test_the_batches_of_workers_are_copied_ahead_and_only_once(pin_memory):
    compat.install(prefetch=3)
    before = sim.counters()["h2d"]
    loader = DataLoader([(n, n) for n in range(8)], num_workers=1, pin_memory=pin_memory)
    for taken, _ in enumerate(Accelerator().prepare(loader), 1):
        eventually(lambda taken=taken: sim.counters()["h2d"] - before == min(taken + 3, 8))


def test_a_batch_that_the_collator_has_dropped_is_still_none():
    def run():
        loader = DataLoader(range(4), collate_fn=lambda rows: None if rows == [2] else torch.tensor(rows))
        return [batch if batch is None else batch.item() for batch in Accelerator().prepare(loader)]

    assert with_and_without(run) == [[0, 1, None, 3]] * 2


def test_an_object_with_its_own_to_may_lie_in_a_reused_buffer():
    buffer = torch.zeros(())

    class Batch:
        def to(self, device, non_blocking):
            return buffer.to(device, copy=True)

    def collate(rows):
        buffer.fill_(rows[0])
        return Batch()

    def run():
        return [batch.item() for batch in Accelerator().prepare(DataLoader(range(6), collate_fn=collate))]

    assert with_and_without(run) == [list(range(6))] * 2


def test_batches_move_as_accelerate_moves_them_and_load_on_the_loops_thread():
    @dataclasses.dataclass
    class Extra:
        lengths: torch.Tensor

    class Own:
        def to(self, device, non_blocking):
            return f"moved to {device.type}"

    def collate(rows):
        tokens = BatchEncoding({"ids": torch.tensor(rows), "spans": [torch.ones(1)], "own": Own()})
        return tokens, Extra(torch.ones(1)), Own(), threading.get_ident()

    def run():
        loader = Accelerator().prepare(DataLoader(range(5), collate_fn=collate))
        return [
            (
                type(tokens),
                tokens.ids.device,
                tokens.ids.item(),
                tokens.spans[0].device,
                tokens.own,
                extra.lengths.device,
                *rest,
            )
            for tokens, extra, *rest in loader
        ]

    plain, prefetched = with_and_without(run)
    assert prefetched == plain


@pytest.mark.parametrize("wrap", [dict, BatchEncoding])
@pytest.mark.parametrize("dispatch", [False, True])
def test_copies_overlap_a_loop_that_waits_at_each_step(wrap, dispatch):
    def collate(rows):
        return wrap({"pixels": torch.zeros(2_000_000, dtype=torch.uint8), "noise": torch.rand(1)})

    def run():
        torch.accelerator.synchronize()
        start = sim.now()
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        for _ in accelerator.prepare(DataLoader(range(10), collate_fn=collate, pin_memory=True)):
            sim.work(2)
            torch.accelerator.current_stream().synchronize()
        return round(sim.now() - start)

    earlier = sim.configure(bandwidth=1e9, latency=0, operator_cost=0)
    try:
        assert with_and_without(run, prefetch=2) == [40, 22]  # on the simulator's clock
    finally:
        sim.configure(**earlier)


@pytest.mark.parametrize("placed", [True, False])
def test_workers_get_the_hand_off_and_the_loader_stays_as_it_was(placed):
    own_iter, given = DataLoaderShard.__iter__, DataLoader(range(6), num_workers=1)
    loader = Accelerator(device_placement=placed).prepare(given)
    compat.install(prefetch=2)
    before = handoff.batches_received
    for batch in loader:
        assert batch.is_cpu != placed and isinstance(loader, DataLoader) and loader.collate_fn is given.collate_fn
    assert handoff.batches_received == before + 6
    compat.uninstall()
    assert DataLoaderShard.__iter__ is own_iter


def test_an_epoch_survives_a_look_at_the_first_batch_and_an_error_keeps_its_place():
    def collate(rows):
        return torch.tensor(12 // (6 - rows[0]))

    compat.install(prefetch=3)
    loader, seen = Accelerator().prepare(DataLoader(range(8), collate_fn=collate, num_workers=1)), []
    with pytest.raises(ZeroDivisionError):
        for batch in loader:
            seen.append(batch.item())
            if len(seen) == 2:
                assert next(iter(loader)).item() == 2
    assert seen == [2, 2, 3, 4, 6]  # accelerate takes each batch a step early


@pytest.mark.parametrize(("prefetch", "error"), [(-1, ValueError), (1.5, TypeError), ("2", TypeError)])
def test_a_bad_depth_changes_nothing(prefetch, error):
    with pytest.raises(error, match="prefetch must be"):
        compat.install(prefetch=prefetch)
    assert torch.distributed.utils._to_kwargs is not compat.to_kwargs


@pytest.mark.parametrize(
    "wrap", [lambda loader: loader, lambda loader: tqdm(loader, disable=True)], ids=["bare", "tqdm"]
)
def test_prefetch_may_wrap_a_prepared_loader_but_not_run_it_ahead(wrap):
    accelerator = Accelerator(gradient_accumulation_steps=3)
    loader = accelerator.prepare(DataLoader(range(10)))
    assert list(steps(accelerator, ferry.prefetch(wrap(loader), DEVICE))) == list(steps(accelerator, loader))
    for thread in (True, False):
        with pytest.raises(TypeError, match=r"end-of-epoch.*compat\.install\(prefetch=2\)"):
            ferry.prefetch(wrap(loader), DEVICE, thread=thread)


def test_accelerate_cannot_prepare_a_prefetcher():
    accelerator, batches = Accelerator(), ferry.prefetch(DataLoader(range(4)), DEVICE)
    for prepare in (accelerator.prepare, accelerator.prepare_data_loader, prepare_data_loader):
        with pytest.raises(TypeError, match=r"every rank.*compat\.install\(prefetch=2\)"):
            prepare(batches)
    assert isinstance(batches, ferry.Prefetcher) and not isinstance(batches, DataLoader)
