"""The workloads that move one batch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.batches import BATCHES, cast, leaves, mapped, refill
from torchferry._tools.bench.contest import Contender, Contest, pinned_copy
from torchferry._tools.bench.machine import Machine


def contests(workload: str, machine: Machine, quick: bool) -> Iterator[Contest]:
    batch = BATCHES[workload]
    host = batch.make(quick)
    if batch.pinned:  # only a source on the host can be
        yield _contest(workload, "up", mapped(torch.Tensor.pin_memory, host), machine)
    else:
        yield _contest(workload, "up", host, machine)
        yield _contest(workload, "down", mapped(lambda tensor: tensor.to(machine.device), host), machine)


def _contest(workload: str, direction: Literal["up", "down"], source: Any, machine: Machine) -> Contest:
    dtype = BATCHES[workload].dtype
    target = machine.device if direction == "up" else torch.device("cpu")
    nbytes = sum(
        tensor.numel() * (dtype if dtype and tensor.is_floating_point() else tensor.dtype).itemsize
        for tensor in leaves(source)
    )
    contenders = [
        Contender("torchferry", "torchferry", lambda: ferry.to(source, target, dtype=dtype)),
        Contender("torchferry packed", "torchferry", lambda: ferry.to(source, target, dtype=dtype, packed=True)),
        *(Contender(name, "peer", run) for name, run in _peer_runs(source, machine.device, target, dtype)),
        pinned_copy(machine, nbytes, direction),
    ]

    if direction == "down":
        to_pinned = partial(ferry.to, source, target, dtype=dtype, pin_memory=True)
        contenders.insert(2, Contender("torchferry pinned", "torchferry", to_pinned))

    def expect() -> list[torch.Tensor]:
        return [cast(values, dtype) for values in refill(source)]

    return Contest(workload, direction, BATCHES[workload].description, nbytes, contenders, expect)


def _peer_runs(
    source: Any, accelerator: torch.device, target: torch.device, dtype: torch.dtype | None
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The peers cannot cast floats alone as they move them, so that is done for them, on the device."""

    def run_of(move: peers.Move, batch: Any, convert: peers.Move) -> Callable[[], Any]:
        if dtype is None:
            return partial(move, batch)
        return (lambda: convert(move(batch))) if target == accelerator else (lambda: move(convert(batch)))

    cast_leaf = partial(cast, dtype=dtype)
    for name, move in peers.movers(accelerator, target).items():
        yield name, run_of(move, source, partial(mapped, cast_leaf))
    if (tensordict := peers.as_tensordict(list(leaves(source)))) is not None:
        yield "tensordict", run_of(lambda batch: batch.to(target), tensordict, lambda batch: batch.apply(cast_leaf))
