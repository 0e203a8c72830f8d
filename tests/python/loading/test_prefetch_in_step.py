"""By default, `prefetch` changes when bytes are copied and nothing else."""

import collections
import collections.abc
import itertools
import threading

import numpy
import pytest
import torch
from helpers import DEVICE, LARGE, allocated, assert_holds, counted, eventually, mixed, numbers, refilled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchferry as ferry


def uploads_since(before):
    return ferry.sim.counters()["h2d"] - before


def test_an_epoch_of_a_loader_has_its_length():
    assert len(iter(ferry.prefetch(torch.utils.data.DataLoader(range(5), 2), DEVICE))) == 3


def test_the_source_advances_once_per_step_on_the_loops_thread():
    log = []

    def source():
        for step in itertools.count():
            log.append(("load", step, threading.get_ident()))
            yield numbers(2, step)

    batches = ferry.prefetch(source(), DEVICE, depth=3)
    for _ in range(2):
        for batch in itertools.islice(batches, 2):
            log.append(("step", int(batch[0]), threading.get_ident()))
    assert log == [(kind, step, threading.get_ident()) for step in range(4) for kind in ("load", "step")]


def test_a_checkpointed_block_gets_its_own_dropout_mask_beside_a_source_that_draws():
    weight = numbers(64).to(DEVICE).requires_grad_()
    for noise in ferry.prefetch((torch.rand(64, device=DEVICE) for _ in range(20)), DEVICE):
        weight.grad = None
        loss = checkpoint(lambda x: torch.dropout(x * weight, 0.5, True), noise, use_reentrant=False).sum()
        loss.backward()
        torch.testing.assert_close((weight * weight.grad).sum(), loss)


def test_a_source_may_refill_its_tensors():
    for seed, batch in enumerate(list(ferry.prefetch(refilled(4), DEVICE))):
        assert_holds(batch, seed, DEVICE)


def test_what_need_not_move_is_the_sources_own():
    batch = {"resident": numbers().to(DEVICE), "notes": []}
    assert all(moved is batch for moved in ferry.prefetch([batch] * 3, DEVICE))


def test_epochs_are_independent_and_go_on_after_an_error():
    class Reciprocals:
        def __iter__(self):
            return map(torch.tensor, map((6).__floordiv__, (1, 0, 2, 3)))

    batches = ferry.prefetch(Reciprocals(), DEVICE)
    outer = iter(batches)
    assert next(outer).item() == next(iter(batches)).item() == 6
    with pytest.raises(ZeroDivisionError):
        next(outer)
    assert next(outer).item() == 3
    batches.close()
    assert list(outer) == []


def test_the_state_is_asked_for_only_by_the_user():
    class Counter:
        asked, position = 0, 0

        def __iter__(self):
            while True:
                self.position += 1
                yield numbers()

        def state_dict(self):
            self.asked += 1
            return self.position

        def load_state_dict(self, state):
            self.position = state

    source = Counter()
    batches = ferry.prefetch(source, DEVICE)
    batches.load_state_dict(10)
    list(itertools.islice(batches, 3))
    assert (source.asked, batches.state_dict()) == (0, 13)


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("depth", [1, 3])
def test_the_batches_of_a_list_are_copied_depth_ahead_and_only_once(kind, depth):
    source, before = kind({"x": numbers(4, n), "y": torch.tensor(n)} for n in range(8)), ferry.sim.counters()["h2d"]
    for taken, batch in enumerate(ferry.prefetch(source, DEVICE, depth=depth), 1):
        assert batch["x"][0].item() == batch["y"].item() == taken - 1
        eventually(lambda taken=taken: uploads_since(before) == min(taken + depth, 8))
    assert uploads_since(before) == 8


CHANGES = {
    "in place": lambda batches: batches[1]["x"].add_(1),
    "through data": lambda batches: batches[1]["x"].data.add_(1),
    "through numpy": lambda batches: batches[1]["x"].numpy().__setitem__(-1, -0.0),
    "through a view's base": lambda batches: batches[1]["column"]._base.neg_(),
    "transposed": lambda batches: batches[1]["square"].t_(),
    "resized": lambda batches: batches[1]["x"].resize_(2),
    "made to need grad": lambda batches: batches[1]["x"].requires_grad_(),
    "another tensor": lambda batches: batches[1].update(x=numbers(3, 50)),
    "another batch": lambda batches: batches.__setitem__(1, {"x": numbers(1)}),
    "inserted": lambda batches: batches.insert(1, {"x": numbers(1)}),
    "removed": lambda batches: batches.pop(1),
    "appended": lambda batches: batches.append({"x": numbers(1)}),
}


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_loop_may_change_a_batch_whose_copy_has_begun(change, size):
    def run(wrap):
        batches = [
            {"x": numbers(size, n), "square": numbers(4, n).view(2, 2), "column": numbers(6, n).view(3, 2)[:, 1]}
            for n in range(3)
        ]
        seen = []
        for batch in wrap(batches):
            seen.append({key: (value.cpu(), value.stride(), value.requires_grad) for key, value in batch.items()})
            if len(seen) == 1:
                change(batches)
        return seen

    plain = run(lambda batches: ({key: value.to(DEVICE) for key, value in one.items()} for one in batches))
    torch.testing.assert_close(run(lambda batches: ferry.prefetch(batches, DEVICE)), plain, rtol=0, atol=0)


def test_a_list_of_one_array_that_the_loop_refills():
    array, seen = numpy.zeros(3), []
    for batch in ferry.prefetch([torch.from_numpy(array)] * 6, DEVICE):
        seen.append(batch[0].item())
        array[:] = len(seen) % 2
    assert seen == [0, 1] * 3


def test_no_code_of_a_coming_batch_runs_and_its_error_waits():
    log = []

    class Lazy(collections.abc.Mapping):
        def __getitem__(self, key):
            log.append("read")
            return 1

        def __iter__(self):
            return iter("x")

        def __len__(self):
            return 1

    class Registered:
        pass

    class Own:
        def to(self, device):
            log.append("to")

    ferry.register(Registered, lambda obj: (log.append("flatten") or [], None), lambda parts, rest: Registered())
    cycle = [numbers()]
    cycle.append(cycle)
    batches = iter(ferry.prefetch([numbers(), [Lazy(), Registered(), Own()], cycle], DEVICE))
    next(batches)
    assert log == []
    next(batches)
    assert sorted(log) == ["flatten", "read", "to"]
    with pytest.raises(ValueError, match="cycle"):
        next(batches)


def test_each_batch_has_the_modes_of_its_own_step():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **(kwargs or {}))

    operators, batches = [], iter(ferry.prefetch([[numbers(), numbers()] for _ in range(4)], DEVICE))
    next(batches)
    with torch.inference_mode():
        assert next(batches)[0].is_inference()
    assert not next(batches)[0].is_inference()
    with Watching():
        next(batches)
    assert operators.count(torch.ops.aten._to_copy.default) == 2


@pytest.mark.parametrize("packed", [False, True])
def test_early_results_are_what_to_gives(packed):
    shared = numbers(8)
    batch = {"x": numbers(6).view(2, 3).T, "ids": torch.arange(3), "host": numbers(), "big": numbers(LARGE)}
    batch |= {"twice": [shared, shared], "part": shared[2:4], "none": torch.empty(0, 2)}
    options = {"dtype": {"x": torch.half, "big": torch.double}, "skip_keys": "host", "packed": packed}
    with counted() as alone:
        expected = ferry.to(batch, DEVICE, **options)
    with counted() as calls:
        _, moved = ferry.prefetch([None, batch], DEVICE, **options)
    torch.testing.assert_close(moved, expected, check_stride=True)
    assert calls["bytes"] == alone["bytes"] and moved["twice"][0] is moved["twice"][1]
    assert (moved["x"].untyped_storage().nbytes() == moved["x"].nbytes) != packed


def test_closing_frees_the_early_copies():
    before = allocated()
    with ferry.prefetch([None, *(mixed(n) for n in range(3))], DEVICE) as batches:
        epoch = iter(batches)
        next(epoch)
        eventually(lambda: allocated() > before + 2 * 4 * LARGE)
    assert allocated() == before
