"""Shows that memory and descriptors stay flat over a long epoch, many abandoned ones, and behind a stalled stream.

    python benchmarks/standin.py benchmarks/steady_memory.py

There, and on a GPU, device memory is what torch's own caching allocator reserves. Otherwise it runs on `sim`.
Batches come from two loader workers. "Shared" is the memory of their segments, and "descriptors" are those of this
process and of the workers.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.sim._testing import busy  # no public call keeps a simulated stream busy while the host runs

if not torch.cuda.is_available():
    ferry.sim.enable()
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "sim:0")
NAME = torch.get_device_module(DEVICE).get_device_name(DEVICE)
IS_REAL = DEVICE.type == "cuda" and "no GPU" not in NAME
MIB = 1 << 20
# The pools may still gain a block or a segment when threads interleave in a new way. A leak of one batch in a hundred
# is larger.
TOLERANCES = {"host MiB": 32, "pinned MiB": 32, "device MiB": 40, "shared MiB": 16, "descriptors": 8}
BATCH: dict[str, Any] = {"image": torch.rand(300_000), "boxes": [torch.rand(n + 1, 4) for n in range(16)]}


def loader(batches: int, persistent: bool = False) -> DataLoader[Any]:
    samples: Any = [BATCH] * batches
    return DataLoader(samples, None, num_workers=2, persistent_workers=persistent)


def usage() -> list[float]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    pids = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    shared = 0
    for link in links:
        with contextlib.suppress(FileNotFoundError):
            shared += link.stat().st_blocks * 512 if "memfd:torchferry" in os.readlink(link) else 0
    return [
        *(size / MIB for size in (resident, ferry.stats().staging_bytes, torch.accelerator.memory_reserved(), shared)),
        len(links),
    ]


def long_epoch(count: int) -> Iterator[None]:
    with ferry.Sink(lambda _: None) as sink:
        for _, batch in zip(range(count), ferry.prefetch(loader(2 * count), DEVICE), strict=False):
            sink.put(batch)
            yield


def abandoned_epochs(count: int, persistent: bool) -> Iterator[None]:
    batches = ferry.prefetch(loader(20, persistent), DEVICE)
    for _ in range(count):
        for batch in batches:
            batch["image"].sum().item()
            break
        batches.close()
        yield


def behind_a_stall(count: int, move: Callable[[list[torch.Tensor]], Iterable[Any]]) -> Iterator[None]:
    """Batches of 4 MiB, while the stream that takes them is busy for longer than the host needs for them all."""
    if IS_REAL:
        matrix = torch.rand(2048, 2048, device=DEVICE)
        for _ in range(5000):
            torch.mm(matrix, matrix)
    with contextlib.nullcontext() if IS_REAL else busy(DEVICE, may_wait=True):
        for _ in move([torch.rand(MIB).pin_memory()] * count):
            yield


def is_flat(title: str, steps: Callable[[int], Iterator[None]], count: int) -> bool:
    print(f"{title}\n{'after':>9}", *(f"{column:>12}" for column in TOLERANCES))
    samples = []
    for step, _ in enumerate(steps(count), 1):
        if step % (count // 5) == 0:
            samples.append(usage())
            print(f"{step:9}", *(f"{figure:12.1f}" for figure in samples[-1]), flush=True)
    growth = zip(samples[0], samples[-1], TOLERANCES.values(), strict=True)
    return all(last - first <= tolerance for first, last, tolerance in growth)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{DEVICE}: {NAME}, torch {torch.__version__}")
    flat = is_flat("batches through prefetch and Sink", long_epoch, 10_000)
    flat &= is_flat("abandoned epochs, new workers for each", partial(abandoned_epochs, persistent=False), 200)
    flat &= is_flat("abandoned epochs, persistent workers", partial(abandoned_epochs, persistent=True), 200)
    for name, move in (
        ("to", partial(map, partial(ferry.to, device=DEVICE))),
        ("prefetch", partial(ferry.prefetch, device=DEVICE)),
    ):
        flat &= is_flat(f"batches through {name}, behind a stalled stream", partial(behind_a_stall, move=move), 200)
    print("flat" if flat else f"something grew by more than its tolerance: {TOLERANCES}")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
