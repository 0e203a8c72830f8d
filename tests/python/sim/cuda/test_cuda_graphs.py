"""Graph capture records work without its effects, and each replay does it."""

import copy

import pytest
import torch
from torch.testing import assert_close

from torchferry import sim

pytestmark = pytest.mark.cuda


def test_capture_changes_nothing_and_replay_reads_the_current_values():
    total, step, graph = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += step * 2
        noise = torch.rand(8, device="cuda")
    assert total.tolist() == [0] * 4
    graph.replay()
    first = noise.clone()
    step.fill_(5)
    graph.replay()
    assert total.tolist() == [12] * 4 and not torch.equal(noise, first)


def test_a_whole_training_step_is_replayed():
    def step(model, optimizer, x, labels):
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    reference, labels = torch.nn.Linear(4, 3), torch.tensor([0, 2])
    model, graph, static = copy.deepcopy(reference).cuda(), torch.cuda.CUDAGraph(), torch.zeros(2, 4, device="cuda")
    optimizers, resident = [torch.optim.SGD(one.parameters(), 0.1) for one in (model, reference)], labels.cuda()
    with torch.cuda.graph(graph):
        step(model, optimizers[0], static, resident)
    for x in torch.randn(3, 2, 4):
        static.copy_(x)
        graph.replay()
        optimizers[1].zero_grad()
        step(reference, optimizers[1], x, labels)
    assert_close(model.weight.cpu(), reference.weight)


def test_a_stream_that_waits_for_the_capture_joins_it():
    x, side, graph = torch.zeros(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x += 1
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(2):
        graph.replay()
    assert x.tolist() == [2] * 4


def test_a_replay_is_checked():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    with pytest.raises(sim.RaceError, match="missing-wait"), sim.check():
        graph.replay()
        with torch.cuda.stream(torch.cuda.Stream()):
            x.sum()
