"""A warm forward of an offloaded model on the simulator's virtual clock: python benchmarks/offload_overlap.py.

The times are modelled. They show what overlaps what, and are not a GPU's. It exits with 1 if a target is missed.
"""

import sys
from collections.abc import Callable
from functools import partial

import accelerate
import torch
from torch import nn

import torchferry as ferry

ferry.sim.enable()

DEVICE = torch.device("sim:0")
BLOCKS, WIDTH, LAYERS = 24, 512, 4
BLOCK_BYTES = LAYERS * 4 * (WIDTH * WIDTH + WIDTH)
MOST_OVER_BOUND, LEAST_SAVING = 1.1, 0.35


class Block(nn.Module):
    def __init__(self, compute_ms: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self.compute_ms = compute_ms

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
            ferry.sim.work(self.compute_ms / LAYERS, x.device)
        return x


def build(compute_ms: float) -> nn.Module:
    return nn.Sequential(*(Block(compute_ms) for _ in range(BLOCKS)))


def modelled_ms(work: Callable[[], object]) -> float:
    """One warm call, from an idle device until all of its streams are idle again."""
    for _ in range(2):
        work()
    torch.accelerator.synchronize(DEVICE)
    start = ferry.sim.now()
    work()
    torch.accelerator.synchronize(DEVICE)
    return ferry.sim.now() - start


@torch.no_grad()
def main() -> int:
    x = torch.randn(1, WIDTH, device=DEVICE)
    pinned = torch.empty(BLOCK_BYTES, dtype=torch.uint8).pin_memory()
    copy = modelled_ms(lambda: [pinned.to(DEVICE, non_blocking=True) for _ in range(BLOCKS)])
    print(f"Modelled ms for {BLOCKS} blocks of {BLOCK_BYTES / 2**20:.1f} MiB in two slots; {ferry.sim.configure()}\n")
    print(
        "| Copies alone | Compute alone | `ferry.offload` | Ratio to the larger | `accelerate.cpu_offload` | Saving |"
    )
    print("|---|---|---|---|---|---|")
    missed = False
    for ratio in (0.5, 1, 2):
        model = build(ratio * copy / BLOCKS - LAYERS * ferry.sim.configure()["operator_cost"])
        compute = modelled_ms(partial(model.to(DEVICE), x))
        ours = modelled_ms(partial(ferry.offload(model.cpu(), DEVICE, budget=2 * BLOCK_BYTES), x))
        theirs = modelled_ms(partial(accelerate.cpu_offload(ferry.restore(model), DEVICE), x))
        over, saving = ours / max(copy, compute), 1 - ours / theirs
        print(f"| {copy:.2f} | {compute:.2f} | {ours:.2f} | {over:.2f} | {theirs:.2f} | {saving:.0%} |")
        missed |= ratio == 1 and (over > MOST_OVER_BOUND or saving < LEAST_SAVING)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
