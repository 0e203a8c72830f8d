"""The originals rebuild a container by calling its class. The drop-ins do the same wherever that loses nothing."""

import array
import copy
from collections import OrderedDict, UserString
from collections.abc import Callable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any

import torch

from torchferry._support.rules import Answer, Build, Opened

FLAT_SEQUENCES = (str, bytes, range, memoryview, array.array, UserString)


def is_named_tuple(obj: object) -> bool:
    return isinstance(obj, tuple) and hasattr(type(obj), "_fields") and hasattr(type(obj), "_asdict")


def attributes(obj: object) -> dict[str, Any]:
    """What the instance stores, in its dict and in its slots."""
    stored = dict(vars(obj)) if type(obj).__dictoffset__ else {}
    for base in type(obj).__mro__:
        if "__slots__" in vars(base):
            slots = (name for name, member in vars(base).items() if isinstance(member, MemberDescriptorType))
            stored.update((name, getattr(obj, name)) for name in slots if hasattr(obj, name))
    return stored


def _alike(old: Any, new: Any, owners: tuple[Any, Any] = (None, None)) -> bool:
    if old is new or (old is owners[0] and new is owners[1]):  # an attribute may lead back to its owner
        return True
    if type(old) is not type(new) and {type(old), type(new)} != {dict, OrderedDict}:
        return False
    if isinstance(old, torch.Tensor):
        return old.is_cpu and new.is_cpu and old.dtype == new.dtype and torch.equal(old, new)
    if isinstance(old, Mapping):
        return _alike(list(old.items()), list(new.items()), owners)
    if isinstance(old, Sequence) and not isinstance(old, FLAT_SEQUENCES):
        return len(old) == len(new) and all(_alike(a, b, owners) for a, b in zip(old, new, strict=True))
    return bool(old == new)


def _lossless(obj: Any, construct: Build, items: list[Any]) -> Build | None:
    """Returns a function that calls `construct` and restores the simple attributes that it leaves at a default.

    Returns None if `construct` would lose more than that. To find out, it is tried on the object's own items. An item
    with attributes is copied first, because the constructor might set itself as that item's parent.
    """
    try:
        twin = construct([copy.copy(x) if isinstance(x, dict | list) and attributes(x) else x for x in items])
        if not _alike(obj, twin):
            return None
        made = attributes(twin)
        lost = {
            name: value
            for name, value in attributes(obj).items()
            if name not in made or not _alike(value, made[name], (obj, twin))
        }
    except Exception:
        return None
    for name, value in lost.items():
        may_need_moving = isinstance(value, torch.Tensor) or type(value) in (list, tuple, dict)
        if may_need_moving or not isinstance(made.get(name), str | int | float | None):
            return None

    def build(values: list[Any]) -> Any:
        result = construct(values)
        for name, value in lost.items():
            object.__setattr__(result, name, value)
        return result

    return build


def adapt_mapping(mapping: Mapping[Any, Any], argument: Callable[[Any], Any]) -> Answer:
    """`argument(pairs)` is what the original passes to the class."""
    if isinstance(mapping, dict) and not attributes(mapping):
        return None  # the walk gives the same without running the class's code
    cls: Any = type(mapping)
    entries = dict(mapping.items())
    build = _lossless(mapping, lambda values: cls(argument(zip(entries, values, strict=True))), list(entries.values()))
    return None if build is None else Opened(entries, build)


def adapt_sequence(sequence: Sequence[Any], argument: Callable[[Any], Any]) -> Answer:
    """`argument(items)` is what the original passes to the class, unless that is a named tuple."""
    cls: Any = type(sequence)
    items = list(sequence)
    build = _lossless(
        sequence, lambda values: cls(*values) if is_named_tuple(sequence) else cls(argument(values)), items
    )
    return None if build is None else Opened(items, build)


def by_attributes(obj: object) -> Opened:
    """For a container that neither its class nor the walk can rebuild: a copy whose attributes are moved."""
    stored = attributes(obj)

    def build(values: list[Any]) -> Any:
        if not stored:
            return obj
        result = copy.copy(obj)
        for name, value in zip(stored, values, strict=True):
            object.__setattr__(result, name, value)
        return result

    return Opened(stored, build)
