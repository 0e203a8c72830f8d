"""Streams weights from a file in the page cache: python benchmarks/disk_streaming.py [--device cuda].

It times a forward that reads every weight from the file, beside safetensors with `.to()`, and exits with 1 if
torchferry is slower. Without a GPU, start it with benchmarks/standin.py. It then measures host time alone.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import torchferry as ferry
from torchferry._tools.bench.machine import Machine, open_machine

BLOCKS, ROUNDS = 16, 7
# The bytes of the tensors in one block of 32 MiB: matrices with their biases, and a mixture's many small experts.
LAYOUTS = {"8 MiB tensors": [8 << 20, 8 << 10] * 4, "512 KiB tensors": [512 << 10] * 64}


class Block(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.names = [f"weight{index}" for index in range(len(sizes))]
        for name, size in zip(self.names, sizes, strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(size // 4, device="meta")))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, getattr(self, self.names[-1])[-1])


def warm_seconds(forward: Callable[[], torch.Tensor]) -> float:
    """The second of two calls in a row. Each of torchferry's loads ahead for the next, which a pause would hide."""
    forward().item()
    start = time.perf_counter()
    forward().item()
    return time.perf_counter() - start


@torch.no_grad()
def rates(sizes: list[int], machine: Machine, path: Path) -> list[float]:
    """GB/s of torchferry, of safetensors with the file opened for each forward, and with the file kept open."""
    model, device = nn.Sequential(*(Block(sizes) for _ in range(BLOCKS))), machine.device
    save_file({name: torch.full(one.shape, float(name.split(".")[0])) for name, one in model.named_parameters()}, path)
    ferry.offload(model, device, budget=2 * sum(sizes), host_budget=0, checkpoint=path)
    zero, kept = torch.zeros((), device=device), safe_open(path, "pt")

    def with_safetensors(file: safe_open) -> torch.Tensor:
        x = zero
        for index in range(BLOCKS):
            weights = [file.get_tensor(f"{index}.weight{number}").to(device) for number in range(len(sizes))]
            x = x + weights[-1][-1]
        return x

    forwards = [lambda: model(zero), lambda: with_safetensors(safe_open(path, "pt")), lambda: with_safetensors(kept)]
    if any(forward().item() != sum(range(BLOCKS)) for forward in forwards):
        raise SystemExit("A forward gave a wrong sum.")
    with machine.timing():
        rounds = [[warm_seconds(forward) for forward in forwards] for _ in range(ROUNDS)]
    ferry.restore(model)
    return [BLOCKS * sum(sizes) / statistics.median(times) / 1e9 for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the accelerator")
    machine = open_machine(parser.parse_args().device)
    print("| File of 512 MiB, GB/s | `ferry.offload` | safetensors | safetensors, kept mapped |\n|---|---|---|---|")
    is_slower = False
    for label, sizes in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, reopened, kept = rates(sizes, machine, Path(folder, "model.safetensors"))
        print(f"| {label} | {ours:.1f} | {reopened:.1f} | {kept:.1f} |")
        is_slower |= ours < reopened
    sys.exit(is_slower)


if __name__ == "__main__":
    main()
