from contextlib import AbstractContextManager

import torch

from torchferry import _C
from torchferry._support.memory import require_free_memory
from torchferry._support.sizes import Budget, parse_budget
from torchferry._transfer.exit import register_exit_handler


def offload_activations(*, budget: Budget = None) -> AbstractContextManager[None]:
    """Returns a context for a forward. What autograd saves in it waits for the backward in pinned host memory.

    The copies run on a side stream, and the backward reads ahead. Weights, tensors under 128 KiB and tensors that the
    program still holds stay on the device. Gradients are those of a plain run.

    Args:
        budget: The most that waits on each device: bytes, text such as "2GiB", or a share of the current device's
            free memory such as "20%". The newest tensors are the ones that stay.
            The default is just enough for the copies to overlap compute.

    Raises:
        TypeError, ValueError: `budget` is not a size.

    Examples:
        >>> import torch, torchferry as ferry
        >>> x = torch.zeros(1 << 20, device="sim:0", requires_grad=True)
        >>> with ferry.offload_activations():
        ...     loss = x.sin().sin().sin().sin().sin().sum()
        >>> loss.backward()
        >>> x.grad[0].item()
        1.0
    """
    register_exit_handler("activations")
    return _C.ActivationHooks(parse_budget(budget, _free_on_current_device))


def _free_on_current_device() -> int:
    return require_free_memory(_C.resolve(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
