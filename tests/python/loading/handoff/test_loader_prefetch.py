"""`prefetch` gives any DataLoader with workers the hand-off, and changes nothing else about it."""

import functools
import random
import warnings

import pytest
import torch
from helpers import DEVICE
from loader_support import LENT, Filled, is_filled
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

import torchferry as ferry
from torchferry._loading import handoff


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), torch.rand(())])


class Stream(IterableDataset):
    """Refills one buffer, and gives its workers unequal shares."""

    def __iter__(self):
        buffer, worker = torch.zeros(3), get_worker_info().id
        for step in range(3 + 4 * worker):
            yield buffer.fill_(10 * worker + step)


class Counting(DataLoader):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        for batch in super().__iter__():
            yield batch + self.epochs


def epochs(batches):
    torch.manual_seed(0)
    return [[batch.tolist() for batch in batches] for _ in range(2)]


def handed_off_epochs(loader):
    before, attributes = handoff.batches_received, dict(vars(loader))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*slower way")
        got = epochs(ferry.prefetch(loader, DEVICE))
    assert handoff.batches_received - before == sum(map(len, got))
    assert all(vars(loader)[name] is value for name, value in attributes.items() if name != "_iterator")
    return got


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"pin_memory": True}, {"batch_size": None}])
@pytest.mark.parametrize("cls", [DataLoader, Counting])
def test_order_and_seeds_are_the_loaders_own(cls, options):
    def loader():
        return cls(Noisy(), **{"batch_size": 4, "shuffle": True, "num_workers": 2, **options})

    assert handed_off_epochs(loader()) == epochs(loader())


def test_a_subclass_sees_its_own_collate_fn_and_may_replace_it_and_start_late():
    class Curriculum(DataLoader):
        def __iter__(self):
            yield torch.tensor([self.collate_fn is default_collate])
            self.collate_fn = lambda rows: 2 * torch.tensor(rows)
            yield from super().__iter__()

    before, batches = handoff.batches_received, ferry.prefetch(Curriculum(range(2), num_workers=1), DEVICE)
    assert [batch.item() for batch in batches] == [True, 0, 2] and handoff.batches_received == before + 2


def test_a_wrapped_collator_is_an_instance_of_its_class():
    assert isinstance(ferry.collate(functools.partial(list)), functools.partial)


def test_an_iterable_dataset_may_refill_its_buffer():
    first, _ = handed_off_epochs(DataLoader(Stream(), None, num_workers=2))
    assert [batch[0] for batch in first] == [0, 10, 1, 11, 2, 12, 13, 14, 15, 16]


def test_batches_out_of_order_all_arrive():
    for epoch in handed_off_epochs(DataLoader(torch.arange(12), 1, num_workers=2, in_order=False)):
        assert sorted(epoch) == [[index] for index in range(12)]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked(method):
    loader = DataLoader(torch.arange(6), 2, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    assert handed_off_epochs(loader) == [[[0, 1], [2, 3], [4, 5]]] * 2


def test_a_stateful_loader_of_torchdatas():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert handed_off_epochs(stateful(Noisy(), 4, num_workers=2)) == epochs(stateful(Noisy(), 4, num_workers=2))


def test_persistent_workers_go_on_serving_the_loader_itself():
    loader = DataLoader(Filled([LENT] * 6), None, num_workers=1, persistent_workers=True)
    next(iter(ferry.prefetch(loader, DEVICE)))
    assert all(values.is_cpu and is_filled(values, index) for index, (_, values) in enumerate(list(loader)))


def test_workers_that_run_already_get_a_warning_with_the_remedy():
    loader = DataLoader(torch.arange(4), 2, num_workers=1, persistent_workers=True)
    expected = epochs(loader)
    with pytest.warns(UserWarning, match=r"collate_fn=torchferry\.collate"):
        assert epochs(ferry.prefetch(loader, DEVICE)) == expected


def test_a_workers_error_arrives_in_its_place():
    def failing(index):
        return [1 // (2 - index)]

    batches = iter(ferry.prefetch(DataLoader(range(4), None, num_workers=2, collate_fn=failing), DEVICE))
    assert [next(batches), next(batches)] == [[0], [1]]
    with pytest.raises(ZeroDivisionError, match="DataLoader worker"):
        next(batches)


def test_an_empty_loader_and_values_that_stay_on_the_host():
    assert list(ferry.prefetch(DataLoader([], num_workers=1), DEVICE)) == []
    loader = DataLoader(Filled([LENT] * 30), None, num_workers=1, collate_fn=lambda pair: {"raw": pair[1]})
    kept = [batch["raw"] for batch in ferry.prefetch(loader, DEVICE, skip_keys="raw")]
    assert all(values.is_cpu and is_filled(values, index) for index, values in enumerate(kept))
