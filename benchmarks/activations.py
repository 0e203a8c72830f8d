"""Time and peak memory of a training step with offloaded activations: python benchmarks/activations.py [--device cuda].

By default the times are modelled on the simulator. They show what overlaps what, and are not a GPU's. It then exits
with 1 if a target is missed. With `--device cuda` it times transformer blocks with the device's events.
"""

import argparse
import contextlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from modelled_work import Work
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchferry as ferry

BLOCKS = 24
MOST_TIME, MOST_PEAK = 1.05, 0.35
OURS = "`ferry.offload_activations`"
Context = Callable[[], AbstractContextManager[Any]]


class Block(nn.Module):
    """A transformer layer. Given `ms`, its forward takes that modelled time, and its backward twice that."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.ms = 0.0
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def product(self, layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        share = layer.weight.numel() / (12 * self.out.weight.numel())
        result: torch.Tensor = Work.apply(layer(x), share * self.ms, 2 * share * self.ms) if self.ms else layer(x)
        return result

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.product(self.qkv, self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.product(self.out, mixed.transpose(1, 2).flatten(2))
        return x + self.product(self.down, functional.gelu(self.product(self.up, self.norms[1](x))))


class Stack(nn.Module):
    """Calls one block again and again, so that the weights take little time to make and little memory."""

    def __init__(self, width: int, blocks: int, *, checkpointed: bool = False) -> None:
        super().__init__()
        self.block, self.blocks, self.checkpointed = Block(width), blocks, checkpointed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.blocks):
            x = checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x)
        return x.sum()


def contexts(model: nn.Module, device: torch.device) -> dict[str, Context]:
    found: dict[str, Context] = {
        "Plain": contextlib.nullcontext,
        OURS: ferry.offload_activations,
        "`save_on_cpu(pin_memory=True)`": lambda: torch.autograd.graph.save_on_cpu(True, device.type),
    }
    if importlib.util.find_spec("trl"):
        theirs = importlib.import_module("trl.models.activation_offloading").OffloadActivations()
        theirs.update_model_params(model)
        found["TRL's `OffloadActivations`"] = lambda: theirs
    return found


def measure(model: nn.Module, x: torch.Tensor, context: Context, steps: int) -> tuple[float, float]:
    """The median ms of `steps` warm steps, and their peak in MiB above what was allocated before."""
    backend, times = torch.get_device_module(x.device), []
    for step in range(-1, steps):
        backend.synchronize()
        time.sleep(0.01)  # autograd's thread lets go of the last step
        if step == 0:
            backend.reset_peak_memory_stats()
            before = backend.memory_allocated()
        start, end = (backend.Event(enable_timing=True) for _ in range(2))
        start.record()
        with context():
            loss = model(x)
        loss.backward()
        end.record()
        backend.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[1:]), (backend.max_memory_allocated() - before) / 2**20


def compare(regime: str, model: nn.Module, x: torch.Tensor, steps: int) -> tuple[float, float]:
    """Prints a row for each way, and returns our time and peak as shares of the plain run's."""
    results = {}
    for name, context in contexts(model, x.device).items():
        ms, peak = results[name] = measure(model, x, context, steps)
        plain_ms, plain_peak = results["Plain"]
        print(
            f"| {regime} | {name} | {ms:.1f} | {ms / plain_ms:.2f} | {peak:.0f} | {peak / plain_peak:.0%} |", flush=True
        )
    return results[OURS][0] / plain_ms, results[OURS][1] / plain_peak


def print_header(title: str) -> None:
    print(f"{title}\n\n| Regime | Way | Step, ms | Ratio | Peak, MiB | Share |\n|---|---|---|---|---|---|")


def modelled(device: torch.device) -> int:
    model, x = Stack(64, BLOCKS).to(device), torch.randn(16, 32, 64, device=device)
    before = ferry.stats().bytes
    with ferry.offload_activations(budget=0):
        model(x)
    block_bytes = (ferry.stats().bytes - before) / BLOCKS
    model.block.ms = 1.0
    print_header(f"Modelled: {BLOCKS} blocks that each save {block_bytes / 2**20:.1f} MiB in a forward of 1 ms")
    missed = False
    for copy_ms in (0.5, 2):
        ferry.sim.configure(bandwidth=1e3 * block_bytes / copy_ms, latency=0, operator_cost=0)
        ratio, share = compare(f"{copy_ms} ms on the link", model, x, steps=1)
        missed |= share > MOST_PEAK or (copy_ms < 1 and ratio > MOST_TIME)
    return int(missed)


def timed(device: torch.device, *, tiny: bool) -> None:
    """With checkpoints a block saves only its input, which a link can hide. Without, it saves 16 times as much."""
    width, length, blocks = (64, 32, 3) if tiny else (4096, 1024, 12)
    name = torch.get_device_module(device).get_device_name(device)
    print_header(f"{name}: {blocks} blocks of width {width}, in bfloat16")
    with device:
        model = Stack(width, blocks).bfloat16()
    for regime, checkpointed, batch in (("Checkpoints", True, 8), ("No checkpoints", False, 1)):
        model.checkpointed = checkpointed
        x = torch.randn(32 if tiny else batch, length, width, device=device, dtype=torch.bfloat16)
        compare(f"{regime}, {x.numel() // width} tokens", model, x.requires_grad_(), steps=1 if tiny else 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="sim", help="sim, or a GPU such as cuda")
    parser.add_argument("--tiny", action="store_true", help="rehearse the GPU's run with a tiny model")
    arguments = parser.parse_args()
    if arguments.device == "sim":
        ferry.sim.enable()
        return modelled(torch.device("sim"))
    device = torch.device(arguments.device)
    torch.accelerator.set_device_index(device.index or 0)
    timed(device, tiny=arguments.tiny)
    return 0


if __name__ == "__main__":
    sys.exit(main())
