"""Replacements for members of nn.Module, which each module of an offloaded model gets."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import nn

from torchferry import _private_torch as private
from torchferry._offload.exchange import swap
from torchferry._offload.placeholder import LentWeight, OffloadedWeight
from torchferry._offload.streamer import StreamedWeight, lent


class ParameterTable(dict[str, Any]):
    """A module's `_parameters`. The thread that borrowed a weight gets that, and any other gets the placeholder."""

    def __init__(self, parameters: dict[str, Any], attachment: Any) -> None:
        super().__init__(parameters)
        self.attachment = attachment

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return lent.tensors.get(id(parameter), parameter)

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, LentWeight):  # a forward is tying weights: store the parameter, which outlasts the loan
            tables = (dict.values(private.parameter_table(module)) for module in self.attachment.model.modules())
            value = next((own for own in chain.from_iterable(tables) if lent.tensors.get(id(own)) is value), value)
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> list[Any]:  # type: ignore[override]
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return [(name, self[name]) for name in self]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "An offloaded model cannot be copied or pickled. Save its state_dict(), or call torchferry.restore(model)."
        )


def refuse_conversion(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
    """Replaces `_apply`, which `to` and `half` call. It allows only a conversion that would change nothing."""
    tensors = chain(module.parameters(recurse), module.buffers(recurse))
    for device, dtype in {(tensor.device, tensor.dtype) for tensor in tensors}:
        converted = convert(torch.empty(0, device=device, dtype=dtype))
        if (converted.device, converted.dtype) != (device, dtype):
            raise RuntimeError(
                f"An offloaded model cannot be moved or cast, here from {dtype} on {device} to {converted.dtype} on "
                f"{converted.device}. Call torchferry.restore(model) first."
            )
    return module


def _streamed(tensor: Any) -> StreamedWeight | None:
    weight = tensor._ferry_source.weight if isinstance(tensor, OffloadedWeight) else None
    return weight if isinstance(weight, StreamedWeight) else None


def save_real_weights(save: Callable[..., None], destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    """Replaces `_save_to_state_dict`, so that the user's state-dict hooks see real weights too."""
    saved: dict[str, Any] = {}
    save(saved, prefix, keep_vars)
    for name, tensor in saved.items():
        weight = None if keep_vars else _streamed(tensor)
        if weight is not None:
            tensor = tensor._ferry_source.select(weight.streamer.export(weight))
        destination[name] = tensor


def fill_later_parameters(model: nn.Module) -> None:
    """Gives real values to parameters that were made from views of streamed weights, such as by `weight_norm`."""
    for parameter in model.parameters():
        if isinstance(parameter, OffloadedWeight) and id(parameter) in parameter._ferry_source.weight.views:
            swap(parameter, nn.Parameter(parameter.on_host().clone(), parameter.requires_grad))
            del vars(parameter)["_ferry_source"]


def check_load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Stops `load_state_dict` before it has changed anything, if it could not change everything."""
    if metadata.get("assign_to_params_buffers"):
        raise RuntimeError("An offloaded model cannot load with assign=True. Call torchferry.restore(model) first.")
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if prefix + name in state and (weight := _streamed(parameter)):
            weight.require_writable()
