"""Makes the placeholder for one of a model's tensors, of a class that still passes for the tensor's own."""

import functools
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.tensors import IS_PARAMETER, swap_tensor_impl, torch_function_of
from torchferry._offload.weights import parts
from torchferry._offload.weights.placeholder import (
    CPU,
    OffloadedWeight,
    real_form,
    tie_to_copy,
    without_memory,
)
from torchferry._offload.weights.weight import Expression, StreamedWeight
from torchferry._transfer.to import to


@functools.cache
def _placeholder_class(cls: type[torch.Tensor]) -> type[torch.Tensor]:
    """The class of the placeholder for a weight of class `cls`. Libraries know their quantized weights by class."""
    if cls in (torch.Tensor, nn.Parameter):
        return OffloadedWeight

    def move(self: Any, *args: Any, **kwargs: Any) -> Any:  # the class's own `to` gets real tensors, not the model's
        probe = torch.empty(0, device=self.device, dtype=self.dtype)
        if probe.to(*args, **kwargs) is probe:
            return self
        return real_form(self, lambda part: part.data.clone(), self.device).to(*args, **kwargs)

    members: dict[str, Any] = {"_ferry_class": cls} | torch_function_of(cls)
    members |= {"detach": parts.plain} | ({"to": move} if cls.to is not torch.Tensor.to else {})
    return type(cls.__name__, (OffloadedWeight, cls), members)


def placeholder_for(weight: StreamedWeight, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns the placeholder that `tensor` is to be exchanged with, and gives `tensor` the attributes of one."""
    placeholder = without_memory(weight.like, _placeholder_class(type(tensor)), device)
    _C.share_version(placeholder, weight.like)
    for one in (placeholder, tensor):
        vars(one)[parts.VALUE] = Expression(weight)
    if type(tensor) is nn.Parameter:
        vars(tensor)[IS_PARAMETER] = True
    weight.placeholders.append(tensor)
    return placeholder


def keep_on_host(name: str, tensor: torch.Tensor) -> None:
    """Frees the device of a tensor that splits into parts. Each operation then uploads the parts that it reads."""
    for owner, attribute in list(parts.inner_parts(tensor)):
        if type(part := vars(owner)[attribute]) is torch.Tensor:
            values = to(part.detach(), CPU)
            vars(owner)[attribute] = tie_to_copy(without_memory(values, OffloadedWeight, part.device), name, values)
    if not parts.is_wrapper(tensor):
        values = to(parts.plain(tensor), CPU)
        placeholder = without_memory(values, _placeholder_class(type(tensor)), tensor.device)
        _C.swap_tensors(swap_tensor_impl, tie_to_copy(tensor, name, values), placeholder)


def forget_value(tensor: torch.Tensor) -> None:
    vars(tensor).pop(parts.VALUE, None)
    if type(tensor) is nn.Parameter:
        vars(tensor).pop(IS_PARAMETER, None)
