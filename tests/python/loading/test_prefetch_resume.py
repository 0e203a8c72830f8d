"""Reading ahead loses nothing: not in a checkpoint, and not between the epochs of one stream."""

import itertools
import threading

import pytest
import torch
from helpers import DEVICE, allocated, eventually, numbers

import torchferry as ferry

both_ways = pytest.mark.parametrize("thread", [True, False])


class Resumable:
    """Hands out the very dict that it goes on to change."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        while self.state["next"] < 8:
            self.state["next"] += 1
            yield torch.tensor(self.state["next"] - 1)
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class ResumableStream(Resumable):
    def __iter__(self):
        return self

    def __next__(self):
        self.state["next"] += 1
        return torch.tensor(self.state["next"] - 1)


def first(count, batches):
    return [batch.item() for batch in itertools.islice(batches, count)]


@both_ways
def test_the_state_is_the_sources_own_as_of_the_last_batch_received(thread):
    source = Resumable()
    batches = ferry.prefetch(source, DEVICE, depth=3, thread=thread)
    assert batches.state_dict() == {"next": 0}
    epoch = iter(batches)
    for received in range(9):
        assert batches.state_dict() == {"next": received}
        batches.state_dict().clear()
        next(epoch, None)
    assert batches.state_dict() == {"next": 0}


@both_ways
@pytest.mark.parametrize("kind", [Resumable, ResumableStream])
def test_the_state_outlasts_a_break_and_loading_one_drops_what_was_read_ahead(thread, kind):
    source = kind()
    batches = ferry.prefetch(source, DEVICE, thread=thread)
    epoch = iter(batches)
    assert first(3, epoch) == [0, 1, 2]
    eventually(lambda: source.state["next"] == 5)
    batches.close()
    assert list(epoch) == [] and batches.state_dict() == {"next": 3}
    batches.load_state_dict({"next": 1})
    assert batches.state_dict() == {"next": 1}
    assert first(3, batches) == [1, 2, 3]


def test_a_state_that_cannot_be_saved_troubles_only_those_who_ask_for_it():
    class Unsaved(Resumable):
        def state_dict(self):
            raise NotImplementedError("not for shuffled data")

    batches = ferry.prefetch(Unsaved(), DEVICE, thread=True)
    assert first(2, batches) == [0, 1]
    with pytest.raises(NotImplementedError, match="shuffled"):
        batches.state_dict()


@both_ways
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("error:These batches come")
def test_a_stateful_loader_resumes_from_the_prefetchers_state(thread, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        order = torch.Generator().manual_seed(1)
        return stateful.StatefulDataLoader(range(9), shuffle=True, generator=order, num_workers=workers)

    batches, resumed = ferry.prefetch(loader(), DEVICE, thread=thread), loader()
    batches.state_dict()  # this starts the workers
    seen = first(4, batches)
    resumed.load_state_dict(batches.state_dict())
    assert len(batches) == 9 and seen + first(9, resumed) == first(9, loader())


@both_ways
@pytest.mark.parametrize("make", [lambda: map(torch.tensor, itertools.count()), ResumableStream])
def test_an_iterator_goes_on_where_the_loop_stopped(thread, make):
    batches = ferry.prefetch(make(), DEVICE, depth=3, thread=thread)
    seen = first(2, batches) + first(0, batches) + first(1, batches)
    with batches as same:
        stale = iter(same)
        seen += first(2, stale)
    assert seen + first(5, batches) == list(range(10))
    with pytest.raises(RuntimeError, match="iterated again"):
        next(stale)


def test_a_batch_that_arrives_after_the_break_is_kept_and_so_is_an_error():
    inside, go_on = threading.Event(), threading.Event()

    def stream():
        yield torch.tensor(0)
        inside.set()
        go_on.wait(60)
        yield torch.tensor(1)
        raise OSError("unreadable")

    batches = ferry.prefetch(stream(), DEVICE, thread=True)
    for _ in batches:
        assert inside.wait(60)
        break
    go_on.set()
    assert first(1, batches) == [1]
    with pytest.raises(OSError, match="unreadable"):
        first(1, batches)


@both_ways
def test_an_iterator_that_rewinds_starts_afresh(thread):
    class Rewinding(ResumableStream):
        def __iter__(self):
            self.state["next"] = 0
            return self

    batches = ferry.prefetch(Rewinding(), DEVICE, thread=thread)
    assert first(2, batches) == first(2, batches) == [0, 1]


@both_ways
def test_kept_batches_are_freed_with_the_prefetcher(thread):
    before = allocated()
    with ferry.prefetch(itertools.repeat(numbers()), DEVICE, thread=thread) as batches:
        next(iter(batches))
    del batches
    eventually(lambda: allocated() == before)


def test_leaving_a_with_block_ends_the_source_and_hides_no_error():
    closed = threading.Event()

    class Source:
        def __iter__(self):
            try:
                yield from itertools.repeat(numbers())
            finally:
                closed.set()

    with pytest.raises(KeyError), ferry.prefetch(Source(), DEVICE, thread=True) as batches:
        epoch = iter(batches)
        next(epoch)
        raise KeyError
    assert closed.is_set()
