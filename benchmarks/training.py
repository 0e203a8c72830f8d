"""A warm LoRA step through streamed weights, beside FSDP2's CPU offload: python benchmarks/training.py [--device cuda].

By default the times are modelled on the simulator. They show what overlaps what, and are not a GPU's. It then exits
with 1 if a target is missed. FSDP2 needs CUDA's streams, so for its row run this under `python -m torchferry check
--cuda`. With `--device cuda` it times real kernels.
"""

import argparse
import contextlib
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from modelled_work import Work
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import torchferry as ferry

BLOCKS, LAYERS, SLOTS, MOST_OVER_COMPUTE = 24, 4, 3, 1.1


class Block(nn.Module):
    def __init__(self, weight: torch.Tensor, ms: float) -> None:
        super().__init__()
        self.ms, width = ms, len(weight)
        self.frozen = nn.ParameterList(nn.Parameter(weight.clone(), requires_grad=False) for _ in range(LAYERS))
        self.adapter = nn.Sequential(nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)).to(weight.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.adapter(x)
        for weight in self.frozen:
            x = Work.apply(x @ weight, self.ms / LAYERS, self.ms / LAYERS) if self.ms else x @ weight
        return torch.tanh(x + result)


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def with_fsdp(model: nn.Sequential) -> nn.Module:
    for module in (*model, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    return model


def measure(model: nn.Module, x: torch.Tensor, clock: Callable[[], float], steps: int) -> float:
    times = []
    for _ in range(2 + steps):
        torch.accelerator.synchronize()
        start = clock()
        model(x).sum().backward()
        torch.accelerator.synchronize()
        times.append(clock() - start)
    return statistics.median(times[2:])


def compare(regime: str, weight: torch.Tensor, ms: float, x: torch.Tensor, clock: Callable[[], float]) -> float:
    """Prints a row for each way, and returns our time over the resident model's."""
    budget = SLOTS * LAYERS * weight.nbytes
    ways: dict[str, Callable[[nn.Sequential], nn.Module]] = {
        "Resident": lambda model: model.to(x.device),
        "`ferry.offload(train=True)`": lambda model: ferry.offload(model, x.device, budget=budget, train=True),
    }
    if x.is_cuda:
        ways["FSDP2 with `CPUOffloadPolicy`"] = with_fsdp
    times = []
    for name, place in ways.items():
        gc.collect()
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        times.append(
            measure(place(nn.Sequential(*(Block(weight, ms) for _ in range(BLOCKS)))), x, clock, 1 if ms else 3)
        )
        peak = (torch.accelerator.max_memory_allocated() - before) / 2**20
        print(f"| {regime} | {name} | {times[-1]:.1f} | {times[-1] / times[0]:.2f} | {peak:,.1f} |", flush=True)
    return times[1] / times[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="a GPU, such as cuda")
    parser.add_argument("--width", type=int, help="of each weight; by default 4,096 on a GPU, and otherwise 256")
    arguments = parser.parse_args()
    if arguments.device is None and not (torch.cuda.is_available() and "no GPU" in torch.cuda.get_device_name()):
        ferry.sim.enable()
    device = torch.device(arguments.device or str(torch.accelerator.current_accelerator()))
    width = arguments.width or (4096 if arguments.device else 256)
    weight = (torch.randn(width, width) / width**0.5).to(torch.bfloat16 if arguments.device else torch.float32)
    block_bytes = LAYERS * weight.nbytes
    title = torch.cuda.get_device_name(device) if arguments.device else "Modelled"
    print(f"{title}: {BLOCKS} frozen blocks of {block_bytes / 2**20:.0f} MiB\n")
    print("| Regime | Way | Step, ms | Ratio | Peak, MiB |\n|---|---|---|---|---|")
    with one_rank() if device.type == "cuda" else contextlib.nullcontext():
        if arguments.device:
            for tokens in (16384, 2048):
                x = torch.randn(tokens, width, device=device, dtype=weight.dtype)
                compare(f"{tokens:,} tokens", weight, 0, x.requires_grad_(), lambda: 1e3 * time.perf_counter())
            return 0
        ferry.sim.configure(bandwidth=1e3 * block_bytes, latency=0, operator_cost=0)
        x = torch.randn(4, width, device=device, requires_grad=True)
        over = [compare(f"Copy 1 ms, compute {ms} ms", weight, ms, x, ferry.sim.now) for ms in (1, 0.25)]
    return int(over[0] > MOST_OVER_COMPUTE)


if __name__ == "__main__":
    sys.exit(main())
