"""The whole path that users run: from a loader's workers, through the steps of an optimizer, to a sink."""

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
