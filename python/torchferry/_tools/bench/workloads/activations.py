"""The workload of a training step whose saved activations wait on the host."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import torchferry as ferry
from torchferry._tools.bench.contest import Contender, Contest, Request, Run, Target, placed, require, result_of
from torchferry._tools.bench.model import TOLERANCE, Block, built, input_gradient, modelled_link, modelled_work

Context = Callable[[], contextlib.AbstractContextManager[Any]]

SAVED_PER_LAYER = 2  # its input and its result
MEMORY_TARGET, TIME_TARGET = Target("torchferry", 0.35, ("plain",), "memory"), Target("torchferry", 1.05, ("plain",))


def contests(request: Request) -> Iterator[Contest]:
    return _measured(request) if request.machine.kind == "real" else _modelled(request)


def _measured(request: Request) -> Iterator[Contest]:
    """Twelve layers have the operations of a transformer's layer. With checkpoints, they save only their input."""
    width, layers, depth = (4096, 12, 12) if request.is_full_size else (16, 2, 2)
    block = built(request.machine, partial(Block, width, layers), torch.bfloat16)
    for case, tokens, checkpointed in (("checkpoints", 8192, True), ("no checkpoints", 1024, False)):
        contest = _contest(request, block, depth, torch.randn(tokens, width, dtype=torch.bfloat16), checkpointed)
        yield replace(contest, case=f"{case}, {tokens:,} tokens")


def _modelled(request: Request) -> Iterator[Contest]:
    """A block computes for 1 ms in the forward and 2 ms in the backward."""
    layers, x = 4, torch.randn(1024, 32)
    block = Block(32, layers, work=modelled_work(1 / layers), backward_work=modelled_work(2 / layers))
    for copy_ms, targets in ((0.5, (MEMORY_TARGET, TIME_TARGET)), (2, (MEMORY_TARGET,))):
        with modelled_link(1e3 * layers * SAVED_PER_LAYER * x.nbytes / copy_ms):
            contest = _contest(request, block, 2 if request.quick else 24, x, checkpointed=False)
            yield replace(contest, case=f"a block's copy takes {copy_ms} ms", targets=targets)


def _contest(request: Request, block: Block, depth: int, x: torch.Tensor, checkpointed: bool) -> Contest:
    """One block is called again and again, so that the weights take little time to make and little memory."""
    device = request.machine.device
    block, x = block.to(device), x.to(device)

    def step(context: Context) -> Run:
        def loss(x: torch.Tensor) -> torch.Tensor:
            with context():
                for _ in range(depth):
                    x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
                return x.sum()

        return partial(input_gradient, loss, x)

    def with_trl() -> Run:
        context = require("trl.models.activation_offloading").OffloadActivations()
        context.update_model_params(block)
        return step(lambda: context)

    plain = Contender("plain", "limit", step(contextlib.nullcontext))
    expect = result_of(plain)
    contenders = [
        Contender("torchferry", "torchferry", step(ferry.offload_activations)),
        Contender("save_on_cpu", "peer", step(partial(torch.autograd.graph.save_on_cpu, True, device.type))),
        *([placed("TRL", "peer", request.machine, with_trl)] if importlib.util.find_spec("trl") else []),
        plain,
    ]
    description = f"a forward and a backward through {depth} blocks, whose weights the peaks leave out"
    return Contest(
        request.workload, "up", description, 0, contenders, expect, tolerance=TOLERANCE, measures_memory=True
    )
