"""Types and checks for the arguments that several functions share."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

Device = torch.device | str | int
DType = torch.dtype | Mapping[Any, torch.dtype | None] | None
SkipKeys = Iterable[Hashable] | None


def at_least(minimum: int, name: str, value: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {number}.")
    return number


def key_tuple(skip_keys: SkipKeys) -> tuple[Hashable, ...]:
    if skip_keys is None:
        return ()
    return (skip_keys,) if isinstance(skip_keys, str) else tuple(skip_keys)
