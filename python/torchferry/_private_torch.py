"""Every use of torch's private Python interfaces."""

from collections.abc import Callable
from typing import Any

import torch


def register_device_module(name: str, module: object) -> None:
    torch._register_device_module(name, module)


def custom_device_type() -> int:
    """The number of the PrivateUse1 device type, as `torch.Stream` takes it."""
    return int(torch._C._autograd.DeviceType.PrivateUse1.value)


def wrap_backward(wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Wraps the function through which `backward()` and `grad()` enter autograd. Returns a function that undoes it."""
    original = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = wrap(original)
    return lambda: setattr(torch.autograd, "_engine_run_backward", original)
