"""The whole path that users run: from a loader's workers, through the steps of an optimizer, to a sink."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import torchferry as ferry


def losses(device, move_model, batches, log):
    torch.manual_seed(0)
    model = move_model(torch.nn.Sequential(torch.nn.Linear(8192, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)), device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for inputs, targets in batches:
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log(loss.detach())


def test_training_from_loader_workers_gives_the_losses_of_a_plain_loop(device):
    samples = [(torch.rand(8192), torch.rand(1)) for _ in range(64 * 12)]
    loader = DataLoader(samples, 64, num_workers=2)
    expected, got = [], []
    plain = ([tensor.to(device) for tensor in batch] for batch in loader)
    losses(device, torch.nn.Module.to, plain, lambda loss: expected.append(loss.cpu()))
    with ferry.Sink(got.append) as sink:
        losses(device, ferry.to, ferry.prefetch(loader, device), sink.put)
    torch.testing.assert_close(got, expected)


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.Linear(256, 256).requires_grad_(False)
        self.scale = torch.nn.Parameter(torch.rand(256))

    def forward(self, x):
        return x + torch.tanh(self.frozen(x)) * self.scale


@pytest.fixture
def tuned(device):
    """An offloaded model, and a function that asserts that its gradients are the resident model's."""
    model = torch.nn.Sequential(*(Adapted() for _ in range(8)))
    resident = copy.deepcopy(model).to(device)
    ferry.offload(model, device, budget=2 * 4 * 256 * 256 + (16 << 10), train=True)
    x = torch.rand(32, 256).to(device)

    def gradients(one):
        return torch.autograd.grad(one(x).square().sum(), [block.scale for block in one])

    expected = ferry.to(gradients(resident), "cpu")
    yield partial(gradients, model), lambda got: torch.testing.assert_close(ferry.to(got, "cpu"), expected)
    ferry.restore(model)


def test_a_slot_is_not_refilled_while_a_queued_backward_reads_it(machine, tuned):
    step, assert_right = tuned
    machine.warm_up(step)
    with machine.busy():
        gradients = step()
    assert_right(gradients)


def test_a_backward_is_ordered_after_its_weights_on_any_stream(machine, tuned):
    step, assert_right = tuned
    machine.warm_up(step)
    with machine.on_new_stream():
        with machine.slow_link():
            gradients = step()
        assert_right(gradients)
