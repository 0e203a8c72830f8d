"""The workloads of a forward pass whose weights stay on the host."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import torchferry as ferry
from torchferry._tools.bench import peers
from torchferry._tools.bench.contest import Contender, Contest, Request, Run, Target, pinned_copy, require, result_of
from torchferry._tools.bench.machine import Unavailable
from torchferry._tools.bench.model import TOLERANCE, Block, Glancing, modelled_link, modelled_work, weight_bytes

BANDWIDTH, LATENCY_MS = 16e9, 0.01
TARGETS = (Target("torchferry", 1.1, ("one pinned copy", "compute alone")), Target("torchferry", 0.65, ("accelerate",)))


def contests(request: Request) -> Iterator[Contest]:
    width = 512 if request.quick else 2048
    blocks = [Block(width, 1, Glancing, work=lambda: request.machine.compute(1)) for _ in range(12)]
    yield _contest(request, blocks, width, slots=4)


def overlap(request: Request) -> Iterator[Contest]:
    """Blocks that compute for half as long as their copy takes, as long, and twice as long."""
    if request.machine.kind == "real":
        raise Unavailable("the simulator's clock: add --device sim")
    require("accelerate")
    count, width, layers = (4, 128, 4) if request.quick else (24, 512, 4)
    copy_ms = LATENCY_MS + 1e3 * weight_bytes(Block(width, layers)) / BANDWIDTH
    with modelled_link(BANDWIDTH, LATENCY_MS):
        for ratio in (0.5, 1, 2):
            blocks = [Block(width, layers, work=modelled_work(ratio * copy_ms / layers)) for _ in range(count)]
            contest = _contest(request, blocks, width, slots=2)
            yield replace(contest, case=f"compute {ratio} times the copy", targets=TARGETS if ratio == 1 else ())


def _contest(request: Request, blocks: list[Block], width: int, slots: int) -> Contest:
    device, model = request.machine.device, nn.Sequential(*blocks).requires_grad_(False)
    x, nbytes = torch.randn(1, width).to(device), weight_bytes(model)
    offloaded = ferry.offload(copy.deepcopy(model), device, budget=slots * weight_bytes(blocks[0]))
    resident = Contender("compute alone", "limit", partial(copy.deepcopy(model).to(device), x))
    contenders = [
        Contender("torchferry", "torchferry", torch.no_grad()(lambda: offloaded(x))),
        Contender("by hand", "peer", _by_hand(copy.deepcopy(model), x)),
    ]
    if peers.installed("accelerate"):
        contenders.append(Contender("accelerate", "peer", partial(require("accelerate").cpu_offload(model, device), x)))
    contenders += [pinned_copy(request.machine, nbytes, "up"), resident]
    description = f"a forward of {len(blocks)} blocks with room for {slots}"
    return Contest(request.workload, "up", description, nbytes, contenders, result_of(resident), tolerance=TOLERANCE)


def _by_hand(model: nn.Sequential, x: torch.Tensor) -> Run:
    """Copies each block's pinned weights on the compute stream, just before it runs."""
    model.to(x.device)
    pinned = [[(parameter, parameter.cpu().pin_memory()) for parameter in block.parameters()] for block in model]
    nothing = x.new_empty(0)

    def forward() -> torch.Tensor:
        y = x
        for block, weights in zip(model, pinned, strict=True):
            for parameter, values in weights:
                parameter.data = values.to(x.device, non_blocking=True)
            y = block(y)
            for parameter, _ in weights:
                parameter.data = nothing
        return y

    return forward
