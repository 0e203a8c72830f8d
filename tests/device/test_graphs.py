"""CUDA graph capture, which sim does not have."""

import contextlib
import threading

import pytest
import torch
from batches import assert_arrived, make, overwrite, pinned, placed

import torchferry as ferry


@pytest.fixture
def graph(machine):
    if not machine.backend.captures_graphs:
        pytest.skip("needs cuda")
    return torch.cuda.CUDAGraph()


@pytest.mark.parametrize("non_blocking", [None, True])
def test_a_captured_upload_reads_its_pinned_sources_at_each_replay(machine, device, graph, non_blocking):
    sources = pinned(make())
    machine.warm_up(lambda: ferry.to(sources, device))
    with torch.cuda.graph(graph):
        moved = ferry.to(sources, device, non_blocking=non_blocking)
    for values in (make(), make()):
        overwrite(sources, values)
        graph.replay()
        assert_arrived(moved, values, device)


def test_a_captured_cast_is_replayed(machine, device, graph):
    resident, values = placed(make("large"), device), make("large")
    machine.warm_up(lambda: ferry.to(resident, device, dtype=torch.half))
    with torch.cuda.graph(graph):
        moved = ferry.to(resident, device, dtype=torch.half)
    overwrite(resident, values)
    graph.replay()
    assert_arrived(moved, [tensor.half() for tensor in values], device)


def test_transfers_feed_and_empty_a_graph(machine, device, graph):
    graph.reset()  # of the capture by an earlier attempt
    static = torch.rand(64, device=device)
    machine.warm_up(lambda: static * 2)
    with torch.cuda.graph(graph):
        doubled = static * 2
    batches = [torch.rand(64) for _ in range(6)]

    def replay_each(stall):
        written = []
        with ferry.Sink(written.append) as sink, stall:
            for batch in ferry.prefetch(batches, device):
                static.copy_(batch)
                graph.replay()
                sink.put(doubled)
        return written

    machine.warm_up(lambda: replay_each(contextlib.nullcontext()))  # the capture has emptied the pools
    written = replay_each(machine.busy(may_wait=True))
    assert_arrived(written, [batch * 2 for batch in batches], "cpu")


def test_a_thread_local_capture_survives_a_running_prefetch(machine, device, graph):
    batches, static = [make() for _ in range(3)], torch.ones(64, device=device)
    capturing, sent = threading.Event(), threading.Event()

    def source():
        capturing.wait(30)
        yield from batches
        sent.set()

    machine.warm_up(lambda: (list(ferry.prefetch(batches, device)), static * 2))
    epoch = iter(ferry.prefetch(source(), device, depth=4, thread=True))
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        doubled = static * 2
        capturing.set()
        assert sent.wait(30)
    graph.replay()
    assert_arrived([doubled], [torch.full((64,), 2.0)], device)
    for moved, values in zip(epoch, batches, strict=True):
        assert_arrived(moved, values, device)
