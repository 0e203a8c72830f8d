"""Makes a backward pass through an offloaded model an error, and keeps its graph from holding on to the weights."""

import contextlib
from typing import Any, NoReturn

import torch


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "A backward pass cannot run through offloaded weights, which are for inference only. "
        "Call torchferry.restore(model) before training."
    )


def saving_nothing(unless: bool) -> contextlib.AbstractContextManager[None]:
    if unless or not torch.is_grad_enabled():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse)


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        _refuse()


def refuse_gradient(values: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Returns `values` with a backward that raises, so that an unfrozen parameter does not silently lack a gradient."""
    result: torch.Tensor = _RefuseGradient.apply(values, parameter)
    return result
