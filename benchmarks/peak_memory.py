"""Prints the memory that moving a 2 GiB batch takes besides the batch and its result.

    python benchmarks/standin.py benchmarks/peak_memory.py

Host memory is the peak of the resident set, which includes pinned staging, less what a stand-in keeps there for its
device. Device memory is the peak that torch's allocator has reserved. Each move starts with empty caches.
"""

import contextlib
import ctypes
import re
import sys
from pathlib import Path

import torch

import torchferry as ferry
from torchferry._tools.bench.machine import Machine, open_machine  # no public call stops a stand-in's own buffering

MIB = 1 << 20
BATCH_BYTES = 2048 * MIB
STAGING_LIMIT = 128 * MIB
LEAF_BYTES = (64 * MIB, MIB // 4)  # leaves that travel alone, and leaves that share a copy


def process_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(kibibytes) << 10


def start_afresh(machine: Machine) -> None:
    machine.synchronize()
    ferry.set_staging_limit(STAGING_LIMIT // 2)  # a change of the limit frees the staging
    ferry.set_staging_limit(STAGING_LIMIT)
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM


def measure(name: str, batch: list[torch.Tensor], target: torch.device, machine: Machine) -> list[torch.Tensor]:
    start_afresh(machine)
    host_before, device_before = process_bytes("VmRSS"), torch.accelerator.memory_reserved()
    # The simulator buffers downloads in memory of its own, unless it runs host-only.
    with machine.timing() if target.type == "cpu" else contextlib.nullcontext():
        moved = ferry.to(batch, target)
    machine.synchronize()
    host_result = BATCH_BYTES if target.type == "cpu" else 0
    device_growth = torch.accelerator.max_memory_reserved() - device_before
    device_on_host = device_growth if machine.kind == "stand-in" and target.type != "cpu" else 0
    extra = {
        "pinned": ferry.stats().staging_bytes,
        "host": process_bytes("VmHWM") - host_before - host_result - device_on_host,
        "device": device_growth - (BATCH_BYTES - host_result),
    }
    figures = "".join(f"{nbytes / MIB:7.0f} MiB {where}" for where, nbytes in extra.items())
    print(f"{name:34}{figures}", flush=True)
    return moved


def main() -> None:
    if len(sys.argv) > 1:
        sys.exit(__doc__)
    machine = open_machine()
    if machine.kind == "simulated":
        sys.exit("This measures torch's CUDA allocators. Run it on a GPU or through benchmarks/standin.py.")
    print(f"{machine.device}: {machine.name}, torch {torch.__version__}, staging limit {STAGING_LIMIT // MIB} MiB\n")
    ferry.to(ferry.to([torch.rand(8), torch.rand(MIB)], machine.device), "cpu")  # one-time costs, such as a context
    for leaf_bytes in LEAF_BYTES:
        count = BATCH_BYTES // leaf_bytes
        name = f"{count} leaves of {leaf_bytes >> 10} KiB"
        batch = [torch.ones(leaf_bytes, dtype=torch.uint8) for _ in range(count)]
        batch = measure(f"{name}, up", batch, machine.device, machine)
        measure(f"{name}, down", batch, torch.device("cpu"), machine)


if __name__ == "__main__":
    main()
