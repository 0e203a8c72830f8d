"""The workloads that move one batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.batches import BATCHES, Batch, cast, features, leaves, mapped, refill
from torchferry._tools.bench.contest import Contender, Contest, Request, pinned_copy
from torchferry._tools.bench.machine import Machine


def contests(request: Request) -> Iterator[Contest]:
    batch = BATCHES[request.workload]
    host = batch.make(request.quick)
    if batch.pinned:  # only a source on the host can be
        yield _contest(request, batch, "up", mapped(torch.Tensor.pin_memory, host))
    else:
        yield _contest(request, batch, "up", host)
        yield _contest(request, batch, "down", _resident(host, request.machine))


def freed(request: Request) -> Iterator[Contest]:
    """The same moves, but the time includes the freeing of each result."""
    for name in ("one", "tokens", "detection", "features", "images"):
        contest = _contest(request, BATCHES[name], "up", BATCHES[name].make(request.quick))
        yield replace(contest, case=name, frees_results=True)
    contest = _contest(request, BATCHES["features"], "down", _resident(features(1000), request.machine))
    yield replace(contest, case="features", frees_results=True)


def in_place(request: Request) -> Iterator[Contest]:
    contest = _contest(request, BATCHES["features"], "up", _resident(features(1000), request.machine))
    contenders = [one for one in contest.contenders if one.name == "torchferry" or one.role == "peer"]
    description = f"{contest.description} that are on the device already"
    yield replace(contest, description=description, contenders=contenders, frees_results=True)


def scaling(request: Request) -> Iterator[Contest]:
    """Each size has a contest of its own. In turns, the large batch would scatter the heap and slow the small one."""
    for count in (10, 100) if request.quick else (1000, 100_000):
        contest = _contest(request, BATCHES["features"], "up", features(count, length=16))
        yield replace(
            contest,
            case=f"{count:,} leaves",
            description="features of 16 floats",
            contenders=[one for one in contest.contenders if one.role == "torchferry" or one.name == "by hand"],
            frees_results=True,
        )


def _resident(batch: Any, machine: Machine) -> Any:
    return mapped(lambda tensor: tensor.to(machine.device), batch)


def _contest(request: Request, batch: Batch, direction: Literal["up", "down"], source: Any) -> Contest:
    machine, dtype = request.machine, batch.dtype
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

    return Contest(request.workload, direction, batch.description, nbytes, contenders, expect)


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
