"""The workload of a forward that reads every weight from a file in the page cache, and computes little."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import torchferry as ferry
from torchferry._tools.bench.contest import Contender, Contest, Request, Target, require, result_of
from torchferry._tools.bench.model import Block, Glancing, built, glance, weight_bytes

# The width and the layers of a block of 32 MiB: a few large matrices, and a mixture's many small experts.
LAYOUTS = {"8 MiB matrices": (1448, 4), "512 KiB matrices": (362, 64)}


def contests(request: Request) -> Iterator[Contest]:
    for case, (width, layers) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            yield _contest(request, case, width // 8 if request.quick else width, layers, path)


def _contest(request: Request, case: str, width: int, layers: int, path: Path) -> Contest:
    safe_open, device = require("safetensors").safe_open, request.machine.device
    count, x = 3 if request.quick else 16, torch.randn(1, width).to(device)
    model = built(
        request.machine, lambda: nn.Sequential(*(Block(width, layers, Glancing, used=1) for _ in range(count)))
    )
    require("safetensors.torch").save_file(model.requires_grad_(False).state_dict(), path)
    expect = result_of(Contender("resident", "limit", partial(model.to(device), x)))
    nbytes, names = weight_bytes(model), list(model[0].state_dict())
    ferry.offload(model.to("meta"), device, budget=2 * nbytes // count, host_budget=0, checkpoint=path)

    def with_safetensors(file: Any) -> torch.Tensor:
        y = x
        for index in range(count):
            *_, weight, bias = [file.get_tensor(f"{index}.{name}").to(device) for name in names]
            y = y + glance(weight, bias).tanh()
        return y

    contenders = [
        Contender("torchferry", "torchferry", torch.no_grad()(lambda: model(x))),
        Contender("safetensors", "peer", lambda: with_safetensors(safe_open(path, "pt"))),
        Contender("safetensors, open", "peer", partial(with_safetensors, safe_open(path, "pt"))),
    ]
    targets = (Target("torchferry", 1, ("safetensors",)),) if request.machine.kind == "stand-in" else ()
    description = f"a forward of {count} blocks from a file"
    return Contest(request.workload, "up", description, nbytes, contenders, expect, case, targets=targets)
