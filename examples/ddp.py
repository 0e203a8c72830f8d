"""Trains with DistributedDataParallel on CPU batches that `place_inputs` moves in one transfer a step.

    torchrun --nproc-per-node 2 examples/ddp.py

It uses NCCL if every rank has a GPU, and otherwise gloo on loopback and the simulator. Each step is checked against a
single process that trains on the whole batch.
"""

import copy
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchferry as ferry

STEPS = 20
SAMPLES_PER_RANK = 16


class Labels(NamedTuple):
    target: torch.Tensor
    weight: torch.Tensor


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(
        self,
        views: tuple[torch.Tensor, ...],
        sensors: list[torch.Tensor],
        extras: dict[str, torch.Tensor],
        labels: Labels,
    ) -> torch.Tensor:
        assert (type(views), type(sensors), type(extras), type(labels)) == (tuple, list, dict, Labels)
        prediction: torch.Tensor = self.layers(torch.cat([*views, *sensors, extras["position"]], dim=1)).squeeze(1)
        return (labels.weight * (prediction - labels.target).square()).mean()


def make_batch(rows: torch.Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
    left, right, first, second, position = rows.split(2, dim=1)
    labels = Labels(target=rows.mean(dim=1) + left[:, 0], weight=position[:, 0].sigmoid())
    return ((left, right), [first, second], {"position": position}), {"labels": labels}


def join_group() -> torch.device:
    local_rank, local_ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    has_gpus = torch.cuda.device_count() >= local_ranks
    if not has_gpus:
        ferry.sim.enable(devices=local_ranks)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    device = torch.device("cuda" if has_gpus else "sim", local_rank)
    torch.get_device_module(device).set_device(device)  # first, or every rank would get a context on device 0
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    return device


def devices_with_a_context(device: torch.device) -> list[int]:
    if device.type == "sim":
        return ferry.sim.contexts()
    has_context = vars(torch._C)["_cuda_hasPrimaryContext"]  # only a CUDA build has it
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with: torchrun --nproc-per-node 2 examples/ddp.py")
    device = join_group()
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    reference = Model()
    model = DistributedDataParallel(copy.deepcopy(reference).to(device), device_ids=[device.index])
    ferry.place_inputs(model, device)  # on the wrapper, so that it runs before DDP's own copies
    optimizer = torch.optim.SGD([*model.parameters(), *reference.parameters()], lr=0.2)

    losses = []
    for _ in range(STEPS):
        rows = torch.randn(ranks * SAMPLES_PER_RANK, 10)
        optimizer.zero_grad()
        args, kwargs = make_batch(rows[rank::ranks])
        loss = model(*args, **kwargs)
        loss.backward()
        losses.append(loss.detach())

        args, kwargs = make_batch(rows)
        reference(*args, **kwargs).backward()
        gradients = ferry.to([parameter.grad for parameter in model.parameters()], "cpu")
        torch.testing.assert_close(gradients, [parameter.grad for parameter in reference.parameters()])
        optimizer.step()

    contexts = devices_with_a_context(device)
    assert contexts == [device.index], f"rank {rank} has contexts on devices {contexts}"
    print(
        f"rank {rank} on {device} ({dist.get_backend()}): loss {losses[0].item():.3f} -> {losses[-1].item():.3f}, "
        f"gradients equal a single process's, contexts on {contexts}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
