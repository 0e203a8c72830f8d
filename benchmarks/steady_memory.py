"""Shows that host, pinned and device memory stay flat over a long epoch and over many abandoned ones, on `sim`."""

import argparse
import itertools
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import torchferry as ferry

DEVICE = "sim:0"
MIB = 1 << 20
# The pools may still gain a block when threads interleave in a new way. A leak of one batch in a hundred is larger.
TOLERANCE_MIB = 32
BATCH: dict[str, Any] = {"image": torch.rand(300_000), "boxes": [torch.rand(n + 1, 4) for n in range(16)]}


def memory() -> tuple[float, float, float]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    counters = ferry.sim.counters()
    return resident / MIB, counters["pinned_bytes"] / MIB, counters["device_bytes"] / MIB


def long_epoch(count: int) -> Iterator[Any]:
    with ferry.Sink(lambda _: None) as sink:
        for batch in ferry.prefetch(itertools.repeat(BATCH, count), DEVICE):
            sink.put(batch)
            yield None


def abandoned_epochs(count: int) -> Iterator[Any]:
    batches = ferry.prefetch([BATCH] * 20, DEVICE)
    for _ in range(count):
        for batch in batches:
            batch["image"].sum().item()
            break
        yield None


def is_flat(title: str, steps: Callable[[int], Iterator[Any]], count: int) -> bool:
    print(f"{title}\n{'after':>9}{'host MiB':>11}{'pinned MiB':>12}{'device MiB':>12}")
    samples = []
    for step, _ in enumerate(steps(count), 1):
        if step % (count // 5) == 0:
            samples.append(memory())
            print("{:9}{:11.1f}{:12.1f}{:12.1f}".format(step, *samples[-1]))
    return all(last - first <= TOLERANCE_MIB for first, last in zip(samples[0], samples[-1], strict=True))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    ferry.sim.enable()
    flat = is_flat("batches through prefetch and Sink", long_epoch, 10_000)
    flat &= is_flat("abandoned epochs", abandoned_epochs, 200)
    print("flat" if flat else f"memory grew by more than {TOLERANCE_MIB} MiB")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
