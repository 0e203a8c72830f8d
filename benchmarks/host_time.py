"""Compares the host time of `ferry.to` with that of its peers, the freeing of the results included.

    python benchmarks/standin.py benchmarks/host_time.py

On the stand-in runtime, host time is all the time there is. On a GPU, the driver's calls add to it.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.batches import BATCHES, features, leaves, mapped
from torchferry._tools.bench.contest import Contender, time_in_turns
from torchferry._tools.bench.machine import Machine, open_machine
from torchferry._tools.bench.table import describe, duration

CALLS_PER_SAMPLE = 3

Run = Callable[[], Any]
Figure = tuple[str, float, str]  # a name, a ratio, and the two times behind it


def medians(runs: Mapping[str, Run], machine: Machine) -> dict[str, float]:
    """Seconds per call, for calls made back to back whose results are dropped at once."""

    def repeat(run: Run) -> None:
        for _ in range(CALLS_PER_SAMPLE):
            run()

    contenders = [Contender(name, "peer", partial(repeat, run)) for name, run in runs.items()]
    with machine.timing():
        time_in_turns(contenders, machine, seconds=2.0, fewest_rounds=11)
    return {each.name: statistics.median(each.samples["returned"]) / CALLS_PER_SAMPLE for each in contenders}


def peer_runs(batch: Any, target: torch.device, machine: Machine) -> dict[str, Run]:
    runs: dict[str, Run] = {name: partial(move, batch) for name, move in peers.movers(machine.device, target).items()}
    if (tensordict := peers.as_tensordict(list(leaves(batch)))) is not None:
        runs["tensordict"] = partial(tensordict.to, target)
    return runs


def speedups(ours: Mapping[str, Run], rivals: Mapping[str, Run], machine: Machine) -> Iterator[Figure]:
    seconds = medians({**rivals, **ours}, machine)
    best = min(rivals, key=seconds.__getitem__)
    for name in ours:
        yield (
            name,
            seconds[best] / seconds[name],
            f"{duration(seconds[name])} against {duration(seconds[best])} ({best})",
        )


def uploads(machine: Machine) -> Iterator[Figure]:
    for name in ("one", "tokens", "detection", "features", "images"):
        batch = BATCHES[name].make(False)
        upload = partial(ferry.to, batch, machine.device)
        ours = {f"{name}, up": upload, f"{name}, up, packed": partial(upload, packed=True)}
        yield from speedups(ours, peer_runs(batch, machine.device, machine), machine)


def resident_features(machine: Machine) -> Any:
    return mapped(lambda tensor: tensor.to(machine.device), features(1000))


def download(machine: Machine) -> Iterator[Figure]:
    batch, cpu = resident_features(machine), torch.device("cpu")
    yield from speedups({"features, down": partial(ferry.to, batch, cpu)}, peer_runs(batch, cpu, machine), machine)


def in_place(machine: Machine) -> Iterator[Figure]:
    batch = resident_features(machine)
    rivals = {"accelerate": peer_runs(batch, machine.device, machine)["accelerate"]}
    yield from speedups({"features, in place already": partial(ferry.to, batch, machine.device)}, rivals, machine)


def scaling(machine: Machine) -> Iterator[Figure]:
    """Times the two sizes apart. In turns, the large batch would scatter the heap and slow the small one down."""
    movers: dict[str, peers.Move] = {
        "": partial(ferry.to, device=machine.device),
        ", packed": partial(ferry.to, device=machine.device, packed=True),
        ", by hand": peers.movers(machine.device, machine.device)["by hand"],
    }

    def seconds_per_leaf(count: int) -> dict[str, float]:
        batch = features(count, length=16)
        seconds = medians({name: partial(move, batch) for name, move in movers.items()}, machine)
        return {name: total / count for name, total in seconds.items()}

    few, many = seconds_per_leaf(1000), seconds_per_leaf(100_000)
    for name in movers:
        detail = f"{many[name] * 1e9:.0f} ns against {few[name] * 1e9:.0f} ns per leaf at 1,000"
        yield f"time per leaf at 100,000{name}", many[name] / few[name], detail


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
        for name, ratio, detail in GROUPS[group](machine):
            print(f"{name:34}{ratio:7.2f}x  {detail}", flush=True)


if __name__ == "__main__":
    main()
