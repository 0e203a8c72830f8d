"""The workload of a forward pass whose weights stay on the host."""

from collections.abc import Iterator
from typing import Any

import torch

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.contest import Contender, Contest, pinned_copy
from torchferry._tools.bench.machine import Machine

BLOCKS = 12
BLOCKS_IN_BUDGET = 4


class _Block(torch.nn.Module):
    """Computes for a while, and returns a sample of the weights as it saw them, which is what gets checked."""

    def __init__(self, machine: Machine, weight: torch.Tensor, bias: torch.Tensor) -> None:
        super().__init__()
        self.compute = machine.compute
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.bias = torch.nn.Parameter(bias, requires_grad=False)

    def forward(self) -> list[torch.Tensor]:
        self.compute(1)
        return _sample(self.weight, self.bias)


class _Model(torch.nn.Module):
    def __init__(self, machine: Machine, weights: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleList(_Block(machine, weight, bias) for weight, bias in weights)

    def forward(self) -> list[Any]:
        return [block() for block in self.blocks]


def _sample(weight: torch.Tensor, bias: torch.Tensor) -> list[torch.Tensor]:
    return [weight[0].clone(), weight[-1].clone(), bias.clone()]


def contests(workload: str, machine: Machine, quick: bool) -> Iterator[Contest]:
    width, device = 512 if quick else 2048, machine.device
    weights = [(torch.rand(width, width), torch.rand(width)) for _ in range(BLOCKS)]
    pinned = [(weight.pin_memory(), bias.pin_memory()) for weight, bias in weights]
    nbytes = sum(weight.nbytes + bias.nbytes for weight, bias in weights)
    expected = [values for weight, bias in weights for values in _sample(weight, bias)]

    def by_hand() -> list[Any]:
        seen = []
        for block in pinned:
            weight, bias = (tensor.to(device, non_blocking=True) for tensor in block)
            machine.compute(1)
            seen.append(_sample(weight, bias))
        return seen

    offloaded = ferry.offload(_Model(machine, weights), device, budget=nbytes // BLOCKS * BLOCKS_IN_BUDGET)
    contenders = [
        Contender("torchferry", "torchferry", torch.no_grad()(offloaded)),
        Contender("by hand", "peer", by_hand),
    ]
    if peers.installed("accelerate"):
        from accelerate import cpu_offload

        contenders.append(Contender("accelerate", "peer", cpu_offload(_Model(machine, weights), device)))
    contenders += [
        pinned_copy(machine, nbytes, "up"),
        Contender("compute alone", "limit", _Model(machine, weights).to(device)),
    ]
    description = f"a forward of {BLOCKS} blocks with room for {BLOCKS_IN_BUDGET}"
    yield Contest(workload, "up", description, nbytes, contenders, lambda: expected)
    ferry.restore(offloaded)
