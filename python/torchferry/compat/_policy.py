"""What the drop-ins share: how they reach the engine, and what they tell its walk about an object."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from torchferry import _C

Build = Callable[[list[Any]], Any]
Parts = tuple[list[Any] | dict[Any, Any], Build]
"""An object's children, and the function that rebuilds the object from the moved children."""

Answer = Parts | Literal[True] | None
"""What an adapter tells the walk: the object's parts, True to call its own `to`, or None for the default rules."""


def engine_device(device: Any) -> torch.device | None:
    """The device that `Tensor.to(device)` means, or None if only that call can tell what happens."""
    if not isinstance(device, torch.device | str | int):
        return None
    try:
        named = torch.device(device)
        # To torch, "cpu:0" is another device than "cpu", and is reached by a copy.
        return None if named.type == "cpu" and named.index is not None else _C.resolve(named)
    except (RuntimeError, TypeError, AssertionError):
        return None  # as in the originals, a device that is not there is an error only once a tensor goes to it


def adapt_tensor(tensor: torch.Tensor) -> Answer:
    """A subclass with its own `__torch_function__` moves by its `to`, except torchvision's, which match the engine."""
    owner = next(base for base in type(tensor).__mro__ if "__torch_function__" in vars(base))
    return None if owner is torch.Tensor or owner.__module__.startswith("torchvision.tv_tensors") else True
