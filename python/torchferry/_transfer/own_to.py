"""Objects that have their own `to`: the engine calls `move` and `snapshot` for them."""

import copy
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchferry import _C
from torchferry._adapters.torch.modules import APPLY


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


def _memory_of(tensor: torch.Tensor) -> Any:
    if not _C.is_plain_data(tensor.detach()):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _copied_weights(module: nn.Module) -> dict[int, Any]:
    """The start of `deepcopy`'s memo, so that a module's tensors come down together."""
    tensors, first_over = list(_plain_tensors(module)), dict[Any, torch.Tensor]()
    tied_to = {id(tensor): first_over.setdefault(_memory_of(tensor), tensor) for tensor in tensors}
    copies = _moved_by_id(list(first_over.values()), torch.device("cpu"))
    copies |= {id(tensor): tensor.detach().clone() for tensor in first_over.values() if tensor.is_cpu}
    memo: dict[int, Any] = {key: copies[id(first)] for key, first in tied_to.items()}
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter):
            parameter = memo[id(tensor)] = nn.Parameter(memo[id(tensor)], tensor.requires_grad)
            parameter.grad = memo.get(id(tensor.grad))
    return memo


def _is_resource(value: Any) -> bool:
    """Whether it is something like a lock or an open file, whose copy would fail, or would close the original."""
    if hasattr(type(value), "to") or hasattr(type(value), "__deepcopy__"):
        return False
    if hasattr(type(value), "__del__") or isinstance(value, ModuleType):
        return True
    try:
        value.__reduce_ex__(4)
    except TypeError:
        return True
    return False


def _resources_in(obj: Any) -> dict[int, Any]:
    resources, seen, pending = {}, set(), [obj]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, torch.Tensor | type | str | int | float):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            pending += value.values() if isinstance(value, dict) else value
        elif _is_resource(value):
            resources[id(value)] = value
        else:
            pending += getattr(value, "__dict__", {}).values()
    return resources


def _copy_on_host(obj: Any) -> Any:
    memo = _copied_weights(obj) if isinstance(obj, nn.Module) else {}
    memo |= _resources_in(obj)  # the copy shares them
    try:
        with _CopiesGoToTheHost():
            return copy.deepcopy(obj, memo)
    except (TypeError, copy.Error, NotImplementedError) as error:
        raise TypeError(
            f"A Sink must copy a {type(obj).__name__}, because its `to` may work in place, but cannot: {error}. "
            "Put its state_dict() or its tensors instead, or describe its class with torchferry.register"
        ) from error
