"""How the drop-ins reach the engine."""

from typing import Any

import torch

from torchferry import _C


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
