from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from torchferry import _C
from torchferry._support.arguments import Device, SkipKeys, key_tuple
from torchferry._transfer.traced import traced_to

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _PlaceInputs:
    """A class and not a closure, so that a module with the hook can still be copied and pickled."""

    device: torch.device
    skip_keys: tuple[Hashable, ...]

    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        if is_dynamo_compiling():
            return traced_to((args, kwargs), self.device, None, None, self.skip_keys, False)
        return _C.overlapped_to((args, kwargs), self.device, self.skip_keys)


def place_inputs(module: torch.nn.Module, device: Device, *, skip_keys: SkipKeys = ()) -> RemovableHandle:
    """Move the arguments of each call of `module` to `device`, in one transfer that overlaps earlier compute.

    Under DistributedDataParallel, pass the wrapper: it would otherwise copy the inputs first, one by one. `skip_keys`
    also names keyword arguments. Returns a handle whose `remove()` undoes this. Raises TypeError for a non-module.

    Examples:
        >>> import torch, torchferry as ferry
        >>> model = torch.nn.Linear(4, 2).to("sim:0")
        >>> handle = ferry.place_inputs(model, "sim:0")
        >>> model(torch.ones(4)).device
        device(type='sim', index=0)
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"place_inputs needs a torch.nn.Module, but got a {type(module).__name__}.")
    hook = _PlaceInputs(_C.resolve(device), key_tuple(skip_keys))
    _C.overlapped_to((), hook.device, hook.skip_keys)  # reports bad keys now, and not in the first forward
    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
