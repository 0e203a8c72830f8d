"""The workload of a training loop: each step computes on a batch of images that has to be fetched."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.batches import BATCHES, ends, leaves, mapped, refill
from torchferry._tools.bench.contest import Contender, Contest, Request, pinned_copy

DISTINCT_BATCHES = 3
KERNELS_PER_STEP = 8


def contests(request: Request) -> Iterator[Contest]:
    machine, quick = request.machine, request.quick
    distinct = [BATCHES["images"].make(quick) for _ in range(DISTINCT_BATCHES)]
    epoch = distinct * (2 if quick else 4)
    resident = mapped(lambda tensor: tensor.to(machine.device), distinct[0])
    nbytes = sum(tensor.nbytes for tensor in leaves(epoch))

    def train(batches: Iterable[Any]) -> list[Any]:
        """Keeps the ends of each tensor as its step saw them, which is what gets checked."""
        seen = []
        for batch in batches:
            seen.append(ends(batch))
            machine.compute(KERNELS_PER_STEP)
        return seen

    def moving_each_step(name: str, move: peers.Move) -> Contender:
        return Contender(name, "peer", lambda: train(map(move, epoch)))

    def expect() -> list[torch.Tensor]:
        refill(distinct)
        return ends(epoch)

    contenders = [
        Contender("torchferry", "torchferry", lambda: train(ferry.prefetch(epoch, machine.device))),
        *(moving_each_step(name, move) for name, move in peers.movers(machine.device, machine.device).items()),
        pinned_copy(machine, nbytes, "up"),
        Contender("compute alone", "limit", lambda: train([resident] * len(epoch))),
    ]
    description = f"a loop of {len(epoch)} steps on pageable images"
    yield Contest(request.workload, "up", description, nbytes, contenders, expect)
