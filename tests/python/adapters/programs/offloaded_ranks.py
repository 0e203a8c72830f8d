"""Two ranks of DDP train a layer between streamed weights, which differ until DDP broadcasts them."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import torchferry as ferry

ferry.sim.enable(devices=2)
dist.init_process_group("gloo")
rank = dist.get_rank()
device = torch.device("sim", rank)


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).requires_grad_(False)
    model[1].requires_grad_()
    model[7].alone = nn.Parameter(torch.rand(8, 8).double(), False)  # in its own bucket, which DDP does not copy
    return model


def train(model):
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.module[1].parameters(), lr=0.1)
    for step in range(3):
        model(torch.full((2, 64), rank + step / 3, device=device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return ferry.to(model.module.state_dict(), "cpu")


expected = train(build(rank).to(device))
assert not torch.equal(expected["1.weight"], build(0)[1].weight)
from_host = ferry.offload(build(rank), device, budget=55_000, train=True)
from_disk = ferry.offload(build(0), device, budget=55_000, train=True, checkpoint=copy.deepcopy(build(0).state_dict()))
for model in (from_host, from_disk):
    torch.testing.assert_close(train(model), expected, rtol=0, atol=0)
dist.destroy_process_group()
print(f"rank {rank} agrees")
