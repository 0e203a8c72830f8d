"""A batch that was handed off is the batch that the loader gives without torchferry."""

import collections
import copy
import dataclasses
import multiprocessing.context
import queue
import threading
import types

import numpy as np
import pytest
import torch
from loader_support import LENT, descriptors, end_workers, through_worker
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import torchferry as ferry

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Target:
    boxes: torch.Tensor
    name: str


class Boxes(torch.Tensor):
    pass


def grid(*sizes, dtype=torch.float32):
    return torch.arange(np.prod(sizes)).to(dtype).view(sizes)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, torch.Tensor):
        assert_close(got, expected, rtol=0, atol=0, check_stride=True)
        assert (got.requires_grad, vars(got)) == (expected.requires_grad, vars(expected))
    elif isinstance(got, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif hasattr(got, "__dict__"):
        assert_same(vars(got), vars(expected))
    else:
        assert np.array_equal(got, expected)


def boxes():
    made = grid(3, 4).as_subclass(Boxes)
    made.format = "xyxy"
    return made


def awkward_batch():
    return {
        "dtypes": [grid(5, dtype=dtype) for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.complex128)],
        "shapes": [torch.tensor(3), torch.empty(0, 4), grid(LENT), grid(7)[7:]],
        "layouts": [grid(2, 3, 4, 5).to(memory_format=torch.channels_last), grid(4, 3).T, grid(3).expand(9, 3)],
        "gaps": [grid(6, 4)[:, :3], grid(9)[3:]],
        "containers": [Point(grid(2), 1), Target(grid(1, 4), "a"), collections.OrderedDict(b=grid(1))],
        "unknown class": types.SimpleNamespace(nodes=grid(3), inner=types.SimpleNamespace(edges=grid(2))),
        "subclass": boxes(),
        "left to torch": [torch.eye(3).to_sparse(), grid(2).requires_grad_(), torch.nn.Parameter(grid(2))],
        "no tensors": [np.arange(50_000), "text", None, {1, 2}],
    }


def test_any_batch_arrives_as_it_does_without_torchferry():
    (expected,) = DataLoader([0], None, num_workers=1, collate_fn=lambda _: awkward_batch())
    assert_same(through_worker(awkward_batch), expected)


@pytest.mark.parametrize("size", [12, 2 * LENT])
def test_repeats_stay_one_object_and_overlapping_views_share_memory(size):
    def make():
        tokens = grid(size)
        return tokens[:-1], tokens[1:], tokens[2:4].view(torch.float64), tokens, tokens

    inputs, labels, wide, whole, again = through_worker(make)
    assert whole is again and torch.equal(labels, grid(size)[1:])
    assert torch.equal(wide, grid(size)[2:4].view(torch.float64))
    labels.zero_()
    assert not inputs.any() and not wide.any()


def test_a_view_of_a_large_table_brings_only_its_own_elements():
    table = grid(1000, 1000)
    row, column, corner = through_worker(lambda: (table[5], table[:, 5], table[:9, :7].T))
    assert [view.untyped_storage().nbytes() for view in (row, column, corner)] == [4000, 4000, 252]
    assert_same([row, column, corner], [table[5].clone(), table[:, 5].clone(), table[:9, :7].T.clone()])


def test_a_view_of_what_the_program_has_shared_stays_one(tmp_path):
    labels = grid(8).share_memory_()
    mapped = torch.from_file(str(tmp_path / "rows"), shared=True, size=8)
    view, *copies = through_worker(lambda: (labels[2:4], grid(2).share_memory_(), mapped[:2]))
    labels.neg_()
    assert view.tolist() == [-2, -3] and not any(one.is_shared() for one in copies)


def test_received_tensors_are_ordinary(tmp_path):
    small, large = through_worker(lambda: default_collate([(grid(2), grid(LENT))] * 2))
    torch.save(large, tmp_path / "large.pt")
    assert torch.equal(torch.load(tmp_path / "large.pt")[1], grid(LENT))
    assert torch.equal(large.resize_(3, LENT)[1], grid(LENT))
    assert small.requires_grad_().sum().requires_grad


def test_subclasses_need_no_descriptor_each():
    before = descriptors()
    batch = through_worker(lambda: [boxes() for _ in range(100)])
    assert descriptors() < before + 10
    assert_same(batch[99], boxes())


SAMPLES = {
    "dicts": lambda index: {"a": grid(2, 3) + index, "b": {"c": index, "d": str(index)}, "e": 0.5, "f": {}},
    "sequences": lambda index: (grid(LENT) + index, [np.arange(3) + index, np.float32(index)], Point(grid(1), True)),
    "other mappings": lambda index: collections.defaultdict(list, a=grid(2) + index),
    "strided": lambda index: [grid(3, 4).T + index, grid(8)[index::4], grid(1, 2, 3).permute(2, 0, 1)],
    "scalars and empty": lambda index: [torch.tensor(index), torch.empty(0, 2)],
    "mixed dtypes": lambda index: grid(3, dtype=torch.float64 if index == 0 else torch.int32),
    "subclass": lambda index: boxes() + index,
    "larger than the cache": lambda index: grid(1_500_001, dtype=torch.int8) + index,
    "extra keys": lambda index: {"a": grid(2), **({"b": 1} if index else {})},
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_default_collation_gives_torchs_result(kind):
    samples = [SAMPLES[kind](index) for index in range(4)]
    (expected,), (got,) = (DataLoader(samples, 4, num_workers=1, collate_fn=fn) for fn in (None, ferry.collate()))
    assert_same(got, expected)


@pytest.mark.parametrize(
    "samples",
    [
        [{"a": grid(2)}, {"a": grid(3)}],
        [{"a": grid(2)}, {"b": grid(2)}],
        [{"a": None}, {"a": None}],
        [[grid(1)], [grid(1), grid(1)]],
        [grid(2), "text"],
        [grid(2, dtype=torch.int64), grid(2)],
        [grid(2).requires_grad_(), grid(2)],
        [torch.eye(2).to_sparse()] * 2,
    ],
)
def test_default_collation_gives_torchs_error(samples):
    def error_of(collate_fn):
        with pytest.raises(Exception, match="DataLoader worker") as raised:
            list(DataLoader(samples, 2, num_workers=1, collate_fn=collate_fn))
        end_workers()
        return raised.type, str(raised.value).strip().splitlines()[-1]

    assert error_of(ferry.collate()) == error_of(None)


def test_stacking_uses_no_file_in_dev_shm(monkeypatch):
    monkeypatch.delattr(torch.storage.TypedStorage, "_new_shared")  # how torch makes that file
    samples = [(grid(2), boxes(), np.ones(2))] * 2
    for collate_fn in (None, lambda batch: default_collate(batch)[::-1]):
        (batch,) = DataLoader(samples, 2, num_workers=1, collate_fn=ferry.collate(collate_fn))
        assert batch[1].shape == (2, 3, 4)


@pytest.mark.parametrize("kind", [torch.Tensor, dict])
def test_the_users_entries_in_torchs_table_of_collate_functions_count(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: "mine")
    (batch,) = DataLoader([{"a": grid(2)}] * 2, 2, num_workers=1, collate_fn=ferry.collate())
    assert batch == ("mine" if kind is dict else {"a": "mine"})


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_without_batching_converts_its_samples(workers):
    (sample,) = DataLoader([(np.ones(2), 3)], None, num_workers=workers, collate_fn=ferry.collate())
    assert_same(sample, [torch.ones(2, dtype=torch.float64), 3])


def test_a_function_that_calls_collate_gets_the_batch_itself():
    inner = ferry.collate()

    def outer(samples):
        with pytest.warns(UserWarning, match="outermost"):
            return inner(samples) + 1

    (batch,) = DataLoader(grid(2), 2, num_workers=1, collate_fn=outer)
    assert batch.tolist() == [1, 2]
    assert through_worker(lambda: [row.tolist() for row in DataLoader(grid(2), 2, collate_fn=inner)]) == [[0, 1]]


def test_the_wrapper_has_its_functions_attributes_and_refuses_what_is_no_function():
    def padded(samples):
        return samples

    wrapper = ferry.collate(padded)
    wrapper.length = 8
    assert padded.length == wrapper.length == 8 and ferry.collate(wrapper) is wrapper
    with pytest.raises(TypeError, match="callable"):
        ferry.collate("pad")


def test_the_wrapper_is_copied_changed_and_called_as_its_collator_is():
    class Padder:
        def __call__(self, samples, extra=0):
            return len(samples) + self.length + extra

    wrapper = ferry.collate(Padder())
    vars(wrapper).update(length=8)
    other = copy.copy(wrapper)
    other.length = 1
    assert (wrapper([0], extra=10), other(samples=[0])) == (19, 2)
    del other.length
    assert vars(other) == {}


class ThreadContext(multiprocessing.context.SpawnContext):
    class Process(threading.Thread):
        pid = property(id)

    class Queue(queue.Queue):
        close = cancel_join_thread = staticmethod(lambda: None)


def test_workers_that_are_threads_give_their_batches(monkeypatch):
    monkeypatch.setattr(torch.utils.data._utils.worker, "_worker_info", None)
    for name in ("_set_worker_signal_handlers", "_set_worker_pids", "_remove_worker_pids"):
        monkeypatch.setattr(torch.utils.data._utils.signal_handling, name, lambda *_: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    loader = DataLoader(grid(4), 2, num_workers=1, multiprocessing_context=ThreadContext(), collate_fn=ferry.collate())
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang():
    with pytest.raises(TypeError, match="pickle"):
        through_worker(lambda: [grid(2), (item for item in ())])


SIGNED = {
    "conjugated": lambda values: values.conj(),
    "negated": lambda values: values.conj().imag,
    "needing grad": lambda values: values.conj().requires_grad_(),
    "parameter": lambda values: torch.nn.Parameter(values.conj()),
}


@pytest.mark.parametrize("view", SIGNED.values(), ids=SIGNED)
def test_a_lazy_sign_survives_the_way_from_a_worker(view):
    values = torch.tensor([1 + 2j, 3 - 4j])
    (got, again), expected = through_worker(lambda: [view(values.clone())] * 2), view(values)
    assert (type(got), got.requires_grad, got.tolist()) == (type(expected), expected.requires_grad, expected.tolist())
    assert again is got
