"""The batches that workers have finished are copied ahead, and the loop still gets what the loader yields."""

import collections
import dataclasses
import functools
import itertools
import time

import pytest
import torch
from helpers import DEVICE, LARGE, allocated, counted, eventually, numbers
from loader_support import LENT
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm import tqdm

import torchferry as ferry

pytestmark = pytest.mark.filterwarnings("error:These batches come")


def samples(count=24):
    return [{"x": numbers(8, n), "y": torch.tensor(n)} for n in range(count)]


def uploads():
    return ferry.sim.counters()["h2d"]


def slowly(batches):
    """Gives the workers and the uploader time to get ahead."""
    for batch in batches:
        yield batch
        time.sleep(0.02)


class Passing(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


SOURCES = {
    "plain": lambda **options: DataLoader(samples(), **options),
    "pinned": lambda **options: DataLoader(samples(), pin_memory=True, **options),
    "subclass": lambda **options: Passing(samples(), **options),
    "progress bar": lambda **options: tqdm(DataLoader(samples(), **options), disable=True),
    "generator": lambda **options: (one for one in Passing(samples(), collate_fn=ferry.collate(), **options)),
    "spawned": lambda **options: DataLoader(samples(), multiprocessing_context="spawn", **options | {"num_workers": 1}),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_the_next_batches_are_copied_depth_ahead_and_only_once(make):
    before = uploads()
    source = make(batch_size=2, num_workers=2, prefetch_factor=4)
    for taken, batch in enumerate(ferry.prefetch(source, DEVICE, depth=3), 1):
        assert batch["y"].tolist() == [2 * taken - 2, 2 * taken - 1]
        if taken > 8 // 2:  # by then, a batch that has come out of turn no longer takes the place of another
            eventually(lambda taken=taken: uploads() - before >= min(taken + 3, 12))
        assert uploads() - before <= taken + 3
    assert uploads() - before == 12


def test_persistent_workers_serve_one_prefetcher_after_another_and_a_broken_epoch_leaves_nothing():
    loader, before = DataLoader(samples(), 2, num_workers=2, persistent_workers=True), allocated()
    for steps in (3, 12, 1, 12):
        start = uploads()
        for taken, batch in enumerate(itertools.islice(ferry.prefetch(loader, DEVICE), steps), 1):
            assert batch["y"].tolist() == [2 * taken - 2, 2 * taken - 1]
            least = start + min(taken + 2, 12)
            eventually(lambda least=least: uploads() >= least)
        del batch
        eventually(lambda: allocated() == before)


def test_only_what_the_loop_moves_crosses_the_link():
    def sample(n):
        return {"raw": numbers(LENT), "x": numbers(64, n), "wide": numbers(128, n), "ids": torch.arange(32)}

    loader = DataLoader([sample(n) for n in range(6)], None, num_workers=1)
    with counted() as calls:
        batches = list(slowly(ferry.prefetch(loader, DEVICE, skip_keys="raw", dtype={"wide": torch.half})))
    assert calls["bytes"] == 6 * 3 * 256 and calls["h2d"] == 6
    for n, batch in enumerate(batches):
        expected = sample(n) | {"wide": numbers(128, n).half()}
        torch.testing.assert_close(batch, expected, check_device=False)
        assert batch["raw"].is_cpu and not batch["x"].is_cpu


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_early_results_are_what_to_gives(packed, pin_memory):
    def make(n):
        table = numbers(12, n).view(3, 4)
        views = [table, table.T, table[1], table[:, 1], table.detach()]
        others = [torch.empty(0, 3), torch.tensor(n), numbers(3) > n, numbers(6).view(2, 3).T, numbers(LARGE, n)]
        return [*views, *others, *(numbers(size, n) for size in range(n % 3))]

    loader = DataLoader(range(7), None, num_workers=1, collate_fn=make, pin_memory=pin_memory)
    for n, batch in enumerate(slowly(ferry.prefetch(loader, DEVICE, packed=packed))):
        torch.testing.assert_close(batch, ferry.to(make(n), DEVICE), check_stride=True)
        batch[0].zero_()
        assert batch[4].all() or n == 0
        assert packed or all(one.untyped_storage().nbytes() == one.nbytes for one in batch)


CHANGES = {
    "in place": lambda tensor: tensor.add_(1),
    "through data": lambda tensor: tensor.data.add_(1),
    "through numpy": lambda tensor: tensor.numpy().__iadd__(1),
}


@pytest.mark.parametrize("size", [4, LENT])
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_subclass_may_change_a_batch_whose_copy_has_begun(change, size, pin_memory):
    class Changing(DataLoader):
        @functools.wraps(DataLoader.__iter__)
        def __iter__(self):
            for step, batch in enumerate(super().__iter__()):
                if step % 2:
                    change(batch[0])
                yield batch

    loader = Changing([[torch.zeros(size), torch.ones(2)]] * 6, None, num_workers=1, pin_memory=pin_memory)
    assert [batch[0].mean().item() for batch in slowly(ferry.prefetch(loader, DEVICE))] == [0, 1] * 3


@dataclasses.dataclass
class Scaled:
    pixels: torch.Tensor

    def __setstate__(self, state):
        vars(self).update(state)
        self.pixels.data /= 2


@dataclasses.dataclass
class ScaledWhenPinned:
    pixels: torch.Tensor

    def pin_memory(self):
        self.pixels.data /= 2
        return self


class ScaledWhenFilled(collections.UserDict):
    def __init__(self, pixels):
        self.data = {"pixels": pixels}

    def update(self, items):
        self.data = {key: value.div_(2) for key, value in items.items()}

    @property
    def pixels(self):
        return self["pixels"]


@pytest.mark.parametrize("size", [4, LENT])
@pytest.mark.parametrize("cls", [Scaled, ScaledWhenPinned, ScaledWhenFilled])
def test_a_batch_may_change_itself_on_its_way(cls, size):
    options = {"collate_fn": lambda n: cls(torch.full((size,), 2.0 * n)), "pin_memory": cls is not Scaled}
    loader = DataLoader(range(6), None, num_workers=1, **options)
    assert [batch.pixels.mean().item() for batch in slowly(ferry.prefetch(loader, DEVICE))] == list(range(6))


def test_a_pin_thread_still_gives_each_tensor_memory_of_its_own():
    def shifted(n):
        row = numbers(4, n)
        return {"moved": [row, row], "ids": row[:-1], "labels": row[1:]}

    loader = DataLoader(range(1, 6), None, num_workers=1, collate_fn=shifted, pin_memory=True)
    for batch in slowly(ferry.prefetch(loader, DEVICE, skip_keys=["ids", "labels"])):
        batch["labels"].zero_()
        batch["moved"][1].zero_()
        assert batch["ids"].all() and batch["moved"][0].all() and batch["ids"].is_pinned()


def test_a_dataset_may_change_the_batches_of_a_loader_inside_it():
    class Doubled(IterableDataset):
        def __iter__(self):
            for row in DataLoader([numbers(2, n) for n in range(6)], None, num_workers=1, collate_fn=ferry.collate()):
                yield row.mul_(2)

    batches = ferry.prefetch(DataLoader(Doubled(), None), DEVICE)
    assert [row[0].item() for row in slowly(batches)] == list(range(0, 12, 2))


def test_batches_may_be_dropped_reordered_and_joined_on_their_way():
    def shuffled():
        rows = iter(DataLoader([numbers(2, n) for n in range(12)], None, num_workers=2, collate_fn=ferry.collate()))
        for first, _, third, fourth in zip(rows, rows, rows, rows, strict=True):
            yield [fourth, third]
            yield [first]

    seen = [[row[0].item() for row in rows] for rows in slowly(ferry.prefetch(shuffled(), DEVICE))]
    assert seen == [[3, 2], [0], [7, 6], [4], [11, 10], [8]]


def test_workers_that_end_at_different_times():
    class Unequal(IterableDataset):
        def __iter__(self):
            worker = get_worker_info().id
            return (torch.tensor(10 * worker + step) for step in range(2 + 4 * worker))

    loader = DataLoader(Unequal(), None, num_workers=2)
    assert [row.item() for row in slowly(ferry.prefetch(loader, DEVICE))] == [row.item() for row in loader]


def forever(loader):
    while True:
        yield from loader


WRAPPERS = {
    "enumerate": enumerate,
    "islice": lambda loader: itertools.islice(loader, 2),
    "generator": forever,
    "transform": lambda loader: (batch["x"] * 2 for batch in loader),
    "late": lambda loader: itertools.chain([1], forever(loader)),
}


@pytest.mark.parametrize("thread", [None, False])
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_hand_off_that_is_lost_behind_a_wrapper_gets_a_warning_and_collate_ends_it(wrap, pin_memory, thread):
    def two_batches(**options):
        source = wrap(DataLoader(samples(4), 2, pin_memory=pin_memory, **options))
        time.sleep(0.05)  # a pin thread may have received all batches before the first is taken
        return list(itertools.islice(ferry.prefetch(source, DEVICE, thread=thread), 2))

    with pytest.warns(UserWarning, match=r"without torchferry's hand-off.*torchferry\.collate") as caught:
        two_batches(num_workers=1)
    assert sum("hand-off" in str(warning.message) for warning in caught) == 1
    assert len(two_batches(num_workers=1, collate_fn=ferry.collate())) == len(two_batches()) == 2


@pytest.mark.filterwarnings("ignore:The hand-off is off")
def test_a_wrapped_fetcher_gets_the_plain_batch_and_a_warning(monkeypatch):
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
    fetch = fetcher.fetch
    monkeypatch.setattr(fetcher, "fetch", lambda self, indices: fetch(self, indices)["y"])
    with pytest.warns(UserWarning, match="without torchferry's hand-off"):
        assert next(iter(ferry.prefetch(DataLoader(samples(), 2, num_workers=1), DEVICE))).tolist() == [0, 1]
