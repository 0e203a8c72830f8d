"""Kernels that take time on the simulator's virtual clock, in a forward and in its backward."""

from typing import Any

import torch

import torchferry as ferry


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward_ms: float, backward_ms: float) -> torch.Tensor:
        ctx.ms = backward_ms
        ferry.sim.work(forward_ms, x.device)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ferry.sim.work(ctx.ms, gradients[0].device)
        return gradients[0], None, None
