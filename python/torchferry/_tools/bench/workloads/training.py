"""The workload of a LoRA step through frozen blocks whose weights stay on the host."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import nn

from torchferry._tools.bench.contest import Contest, Request, Run, Target, result_of
from torchferry._tools.bench.model import (
    TOLERANCE,
    Adapted,
    Block,
    Work,
    built,
    input_gradient,
    modelled_link,
    modelled_work,
    trainers,
    weight_bytes,
)

LAYERS, SLOTS, RANK = 4, 3, 2


def contests(request: Request) -> Iterator[Contest]:
    if request.machine.kind == "real":
        width = 4096 if request.is_full_size else 64
        for tokens in (4 * width, width // 2):
            for contest in _contest(request, torch.randn(tokens, width, dtype=torch.bfloat16), None):
                yield replace(contest, case=f"{tokens:,} tokens")
        return
    x = torch.randn(4, 256)
    with modelled_link(1e3 * weight_bytes(Block(256, LAYERS))):
        for ms, targets in ((1, (Target("torchferry", 1.1, ("resident",)),)), (0.25, ())):
            for contest in _contest(request, x, modelled_work(ms / LAYERS)):
                yield replace(contest, case=f"copy 1 ms, compute {ms} ms", targets=targets)


def _contest(request: Request, x: torch.Tensor, work: Work | None) -> Iterator[Contest]:
    """Yields one contest, which lasts until the generator is resumed."""
    machine, count, x = request.machine, 5 if request.quick else 24, x.to(request.machine.device)

    def adapted_block() -> Block:
        block = Block(x.shape[1], LAYERS, work=work, backward_work=work).requires_grad_(False)
        block.layers[0] = Adapted(cast(nn.Linear, block.layers[0]), RANK)
        return block

    def step(model: nn.Module) -> Run:
        return partial(input_gradient, lambda x: model(x).sum(), x)

    model = built(machine, lambda: nn.Sequential(*(adapted_block() for _ in range(count))), x.dtype)
    with trainers(model, iter, step, SLOTS * weight_bytes(model[0]), machine) as contenders:
        yield Contest(
            request.workload,
            "up",
            f"a forward and a backward through {count} frozen blocks with room for {SLOTS}",
            weight_bytes(model),
            contenders,
            result_of(contenders[0]),
            tolerance=TOLERANCE,
            measures_memory=True,
        )
