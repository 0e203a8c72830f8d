"""Objects that have their own `to`: the engine calls `move` and `snapshot` for them."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchferry import _C
from torchferry._private_torch import APPLY


def move(obj: Any, device: torch.device) -> Any:
    """What `obj.to(device)` returns. A module's tensors move together, unless the module has a way of its own."""
    if not isinstance(obj, nn.Module) or _overrides(obj, "to") or _overrides(obj, APPLY):
        return obj.to(device)
    tensors = list(_plain_tensors(obj))
    if any(tensor.is_meta for tensor in tensors):
        return obj.to(device)  # which explains the error
    moved = _moved_by_id(tensors, device)
    # `Module.to` is `_apply` of `Tensor.to`, so ties, gradients and torch's conversion settings have its meaning.
    return getattr(obj, APPLY)(lambda tensor: moved.pop(id(tensor)) if id(tensor) in moved else tensor.to(device))


def snapshot(obj: Any, device: torch.device) -> Any:
    """What `obj.to(device)` would give now, for the CPU. That method may work in place, so it is called on a copy."""
    duplicate = _copy_on_host(obj)
    moved = duplicate.to(device)
    return duplicate if moved is None else moved


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(getattr(module, method), "__func__", None) is not getattr(nn.Module, method)


def _plain_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters, gradients and buffers for which `_apply` is known to call `Tensor.to` without autograd."""
    if _overrides(module, APPLY):
        return
    for child in module.children():
        yield from _plain_tensors(child)
    parameters = list(module.parameters(recurse=False))
    buffers = [buffer for buffer in module.buffers(recurse=False) if not buffer.requires_grad]
    for tensor in (*parameters, *(parameter.grad for parameter in parameters), *buffers):
        if type(tensor) in (torch.Tensor, nn.Parameter):
            yield tensor  # type: ignore[misc]


def _moved_by_id(tensors: list[torch.Tensor], device: torch.device) -> dict[int, torch.Tensor]:
    """Like `Module.to`, it is complete on return."""
    with torch.no_grad():
        return dict(zip(map(id, tensors), _C.to(tensors, device, None, False, (), False, False), strict=True))


class _CopiesGoToTheHost(TorchFunctionMode):
    """Has `deepcopy` download a tensor. By itself it would clone the whole storage on the device, or refuse a loss."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and (type(args[0]) is torch.Tensor or not args[0].is_leaf):
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))


def _copied_weights(module: nn.Module) -> dict[int, Any]:
    """The start of `deepcopy`'s memo, so that a module's tensors come down together."""
    tensors = list(_plain_tensors(module))
    memo: dict[int, Any] = _moved_by_id(tensors, torch.device("cpu"))
    memo |= {id(tensor): tensor.detach().clone() for tensor in tensors if tensor.is_cpu}
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter):
            parameter = memo[id(tensor)] = nn.Parameter(memo[id(tensor)], tensor.requires_grad)
            parameter.grad = memo.get(id(tensor.grad))
    return memo


def _is_resource(value: Any) -> bool:
    """Whether it is something like a lock or an open file, which cannot be copied at all and is shared instead."""
    try:
        copy.copy(value)
    except Exception:
        return not hasattr(value, "to")
    return False


def _copy_on_host(obj: Any) -> Any:
    memo = _copied_weights(obj) if isinstance(obj, nn.Module) else {}
    memo |= {id(value): value for value in getattr(obj, "__dict__", {}).values() if _is_resource(value)}
    try:
        with _CopiesGoToTheHost():
            return copy.deepcopy(obj, memo)
    except (TypeError, copy.Error, NotImplementedError) as error:
        raise TypeError(
            f"A Sink must copy a {type(obj).__name__}, because its `to` may work in place, but cannot: {error}. "
            "Put its state_dict() or its tensors instead, or describe its class with torchferry.register"
        ) from error
