"""The model that the workloads stream and train, and the ways to place one."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

import torchferry as ferry
from torchferry._tools.bench.contest import Contender, Run, placed
from torchferry._tools.bench.machine import Machine

M = TypeVar("M", bound=nn.Module)
Work = Callable[[], None]

# The same kernels on the same values. A library may still pick another algorithm for another address.
TOLERANCE = 0.02


def glance(weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return weight[0] + weight[-1] + bias


class Glancing(nn.Linear):
    """Reads the ends of its weights and multiplies nothing. The stand-in has no products while it takes host time."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return glance(self.weight, self.bias)


class Block(nn.Module):
    """Square layers that each add to their input, so that every weight shows in a deep model's output.

    A forward calls the last `used` of them, by default all. `work` and `backward_work` queue further kernels for each,
    which give a small block the time of a large one.
    """

    def __init__(
        self,
        width: int,
        layers: int,
        layer: type[nn.Linear] = nn.Linear,
        *,
        used: int | None = None,
        work: Work | None = None,
        backward_work: Work | None = None,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(width, width) for _ in range(layers))
        self.used, self.work, self.backward_work = range(layers - (used or layers), layers), work, backward_work

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index in self.used:
            x = x + self.layers[index](x).tanh()
            if self.work:
                self.work()
            if self.backward_work and x.requires_grad:
                x.register_hook(lambda _, work=self.backward_work: work())
        return x


class Adapted(nn.Module):
    """A frozen linear layer with a trainable product of low rank beside it, as LoRA has it."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        linear = partial(nn.Linear, bias=False, dtype=frozen.weight.dtype, device=frozen.weight.device)
        self.adapter = nn.Sequential(linear(frozen.in_features, rank), linear(rank, frozen.out_features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.frozen(x) + self.adapter(x)
        return result


def built(machine: Machine, make: Callable[[], M], dtype: torch.dtype = torch.float32) -> M:
    """A model on the host. A GPU draws its weights, which would take the host many seconds per gigabyte."""
    with machine.device if machine.kind == "real" else contextlib.nullcontext():
        return make().to(dtype).cpu()


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def input_gradient(loss: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor | None:
    """Runs a forward and a backward. The gradient has passed through every weight, so it is what gets checked."""
    x = x.detach().requires_grad_()
    loss(x).backward()
    return x.grad


def modelled_work(ms: float) -> Work:
    return partial(ferry.sim.work, ms)


@contextlib.contextmanager
def modelled_link(bandwidth: float, latency: float = 0) -> Iterator[None]:
    """Has the virtual clock charge for nothing but this link and `modelled_work`."""
    before = ferry.sim.configure(bandwidth=bandwidth, latency=latency, operator_cost=0)
    try:
        yield
    finally:
        ferry.sim.configure(**before)


@contextlib.contextmanager
def trainers(
    model: M, blocks: Callable[[M], Iterable[nn.Module]], step: Callable[[M], Run], budget: int, machine: Machine
) -> Iterator[list[Contender]]:
    """Copies of `model` that train: resident, which comes first, offloaded, and under FSDP2 if the device is CUDA's."""

    def resident() -> Run:
        return step(copy.deepcopy(model).to(machine.device))

    def offloaded() -> Run:
        return step(ferry.offload(copy.deepcopy(model), machine.device, budget=budget, train=True))

    def sharded() -> Run:
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # one rank needs no network
            os.environ.setdefault(variable, "lo")
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        cleanup.callback(dist.destroy_process_group)
        root = copy.deepcopy(model)
        modules: list[nn.Module] = [*blocks(root), root]
        for module in modules:
            fully_shard(module, offload_policy=CPUOffloadPolicy())
        return step(root)

    with contextlib.ExitStack() as cleanup:
        contenders = [
            placed("resident", "limit", machine, resident),
            placed("torchferry", "torchferry", machine, offloaded),
        ]
        if machine.device.type == "cuda":
            contenders.append(placed("FSDP2", "peer", machine, sharded))
        yield contenders
