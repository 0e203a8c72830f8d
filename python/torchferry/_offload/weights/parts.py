"""Takes a tensor subclass, such as a quantized weight, apart into the plain tensors that it is made of.

A *wrapper* has no memory of its own, and names its inner tensors in `__tensor_flatten__`. Any other subclass has
memory. If it overrides `to`, it may keep more tensors, such as scales, in its attributes or in theirs.
"""

import copy
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torchferry import _C
from torchferry._adapters.torch.modules import apply_to_tensors, buffer_table, parameter_table
from torchferry._adapters.torch.tensors import (
    make_subclass,
    make_wrapper_subclass,
    plain,
)

VALUE = "_ferry_value"  # the attribute that ties a placeholder to its values
_DEEPEST = 4  # attributes of attributes


def is_wrapper(value: object) -> bool:
    return hasattr(type(value), "__tensor_flatten__")


def has_own_to(tensor: torch.Tensor) -> bool:
    return type(tensor).to is not torch.Tensor.to


def own_attributes(value: object) -> dict[str, Any]:
    return {name: attribute for name, attribute in vars(value).items() if name != VALUE}


def _names_of_parts(value: Any) -> list[str]:
    """The attributes of `value` that may be parts, or hold some."""
    if isinstance(value, torch.Tensor):
        if is_wrapper(value):
            return list(value.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return list(own_attributes(value)) if has_own_to(value) else []
    is_record = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, enum.Enum | types.ModuleType))
    return list(vars(value)) if is_record else []


def _origin_of(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device  # where a checkpoint's values arrive


def splits(value: Any, device: torch.device, depth: int = 0) -> bool:
    """Whether all the tensors in `value` are plain data on `device`, and lie where `inner_parts` finds them."""
    if isinstance(value, dict | list | tuple):
        return not _C.leaves(value)
    if isinstance(value, torch.Tensor) and not (
        _origin_of(value.device) == _origin_of(device) and (is_wrapper(value) or _C.is_plain_data(value))
    ):
        return False
    attributes = getattr(value, "__dict__", {})
    return all(
        depth < _DEEPEST and name in attributes and splits(attributes[name], device, depth + 1)
        for name in _names_of_parts(value)
    )


def inner_parts(value: Any) -> Iterator[tuple[Any, str]]:
    """Yields the owner and the attribute of each tensor inside a `value` that splits."""
    for name in _names_of_parts(value):
        inner = vars(value)[name]
        if isinstance(inner, torch.Tensor):
            yield value, name
        yield from inner_parts(inner)


def inner_tensors(value: Any) -> list[torch.Tensor]:
    return [vars(owner)[name] for owner, name in inner_parts(value)]


def empty_wrapper(like: torch.Tensor, cls: type[torch.Tensor], device: torch.device) -> torch.Tensor:
    """A tensor without memory that has the shape, strides and dtype of `like`."""
    with torch.inference_mode(False):  # or it could not be a view of a parameter
        return make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )


def map_parts(value: Any, replace: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> Any:
    """Returns a `value` on `device` whose parts have gone through `replace`, or `value` itself if none has changed."""
    is_tensor = isinstance(value, torch.Tensor)
    result = replace(value) if is_tensor and not is_wrapper(value) else value
    changed = {}
    for name in _names_of_parts(value):
        inner = vars(value)[name]
        if (mapped := map_parts(inner, replace, device)) is not inner:
            changed[name] = plain(mapped) if mapped is result else mapped  # or the result would hold itself
    if result is value:
        if not changed:
            return value
        if not is_tensor:
            result = copy.copy(value)
        elif is_wrapper(value):
            result = empty_wrapper(value, type(value), device)
        else:
            result = make_subclass(type(value), plain(value))
    vars(result).update(own_attributes(value) | vars(result) | changed)
    return result


def convert_in_tables(
    places: list[tuple[dict[str, Any], str]], convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Converts the tensors at these keys whole, as `Module.to` would, so that their classes and gradients take part."""
    holder = nn.Module()
    keys = [(table, name, str(id(dict.get(table, name)))) for table, name in places]
    for table, name, key in keys:
        tensor = dict.get(table, name)
        (parameter_table if isinstance(tensor, nn.Parameter) else buffer_table)(holder)[key] = tensor
    apply_to_tensors(holder, convert)
    for table, name, key in keys:
        table[name] = getattr(holder, key)
