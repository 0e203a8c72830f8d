"""Prints each of the project's speed targets beside its measured figure.

    python tests/standin/run.py benchmarks/targets.py

The figures are host time for calls made back to back, the freeing of their results included. The targets are set for
the stand-in runtime, where that is all the time there is; on a GPU the driver's calls add to it.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

import torchferry as ferry
from torchferry._bench import peers
from torchferry._bench.batches import BATCHES, features, leaves, mapped
from torchferry._bench.machine import Machine, open_machine
from torchferry._bench.table import describe, duration

# Speed-ups over the fastest peer, by default and with packed=True.
UPLOAD_TARGETS = {"one": (1, 1), "tokens": (1.3, 2), "detection": (4, 12), "features": (4, 12), "images": (1.5, 1.5)}
CALLS_PER_SAMPLE = 3
SECONDS = 2.0
FEWEST_ROUNDS = 11

Run = Callable[[], Any]


class Figure(NamedTuple):
    name: str
    ratio: float
    target: float
    detail: str
    is_ceiling: bool = False

    def __str__(self) -> str:
        is_met = self.ratio <= self.target if self.is_ceiling else self.ratio >= self.target
        target = f"{'at most' if self.is_ceiling else 'at least'} {self.target:g}"
        return f"{self.name:34}{self.ratio:7.2f}x  {target:13} {'met' if is_met else 'MISSED':7} {self.detail}"


def medians(runs: Mapping[str, Run], machine: Machine) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in runs}
    rounds, deadline = 0, time.perf_counter() + SECONDS
    with machine.timing():
        while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
            rounds += 1
            for name, run in runs.items():
                machine.synchronize()
                run()
                start = time.perf_counter()
                for _ in range(CALLS_PER_SAMPLE):
                    run()
                samples[name].append((time.perf_counter() - start) / CALLS_PER_SAMPLE)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def peer_runs(batch: Any, target: torch.device, machine: Machine) -> dict[str, Run]:
    runs: dict[str, Run] = {name: partial(move, batch) for name, move in peers.movers(machine.device, target).items()}
    if (tensordict := peers.as_tensordict(list(leaves(batch)))) is not None:
        runs["tensordict"] = partial(tensordict.to, target)
    return runs


def race(ours: Mapping[str, tuple[Run, float]], rivals: Mapping[str, Run], machine: Machine) -> Iterator[Figure]:
    seconds = medians({**rivals, **{name: run for name, (run, _) in ours.items()}}, machine)
    best = min(rivals, key=seconds.__getitem__)
    for name, (_, target) in ours.items():
        detail = f"{duration(seconds[name])} against {duration(seconds[best])} ({best})"
        yield Figure(name, seconds[best] / seconds[name], target, detail)


def uploads(machine: Machine) -> Iterator[Figure]:
    for name, (default, packed) in UPLOAD_TARGETS.items():
        batch = BATCHES[name].make(False)
        upload = partial(ferry.to, batch, machine.device)
        ours = {f"{name}, up": (upload, default), f"{name}, up, packed": (partial(upload, packed=True), packed)}
        yield from race(ours, peer_runs(batch, machine.device, machine), machine)


def resident_features(machine: Machine) -> Any:
    return mapped(lambda tensor: tensor.to(machine.device), features(1000))


def download(machine: Machine) -> Iterator[Figure]:
    batch, cpu = resident_features(machine), torch.device("cpu")
    yield from race({"features, down": (partial(ferry.to, batch, cpu), 2)}, peer_runs(batch, cpu, machine), machine)


def in_place(machine: Machine) -> Iterator[Figure]:
    batch = resident_features(machine)
    rival = peer_runs(batch, machine.device, machine)["accelerate"]
    ours = {"features, in place already": (partial(ferry.to, batch, machine.device), 10)}
    yield from race(ours, {"accelerate": rival}, machine)


def scaling(machine: Machine) -> Iterator[Figure]:
    """One size after the other: in turns, the large batch would scatter the heap and slow the small one down."""
    movers: dict[str, peers.Move] = {
        "": partial(ferry.to, device=machine.device),
        ", packed": partial(ferry.to, device=machine.device, packed=True),
        ", by hand": peers.movers(machine.device, machine.device)["by hand"],
    }

    def seconds_a_leaf(count: int) -> dict[str, float]:
        batch = features(count, length=16)
        seconds = medians({name: partial(move, batch) for name, move in movers.items()}, machine)
        return {name: total / count for name, total in seconds.items()}

    few, many = seconds_a_leaf(1000), seconds_a_leaf(100_000)
    for name in movers:
        detail = f"{many[name] * 1e9:.0f} ns against {few[name] * 1e9:.0f} ns a leaf at 1,000"
        yield Figure(f"a leaf among 100,000{name}", many[name] / few[name], 1.5, detail, is_ceiling=True)


GROUPS = {"uploads": uploads, "download": download, "in-place": in_place, "scaling": scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"by default all of: {', '.join(GROUPS)}")
    groups = parser.parse_args().groups or list(GROUPS)
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)!r}; choose from {', '.join(GROUPS)}")
    if "in-place" in groups and not peers.installed("accelerate"):
        parser.error("in-place compares with accelerate, which is not installed")
    machine = open_machine()
    print(f"{describe(machine.header())}\nPeers: by hand, {', '.join(peers.versions())}\n")
    for group in groups:
        for figure in GROUPS[group](machine):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
