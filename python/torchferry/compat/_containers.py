"""The originals rebuild a container by calling its class. That is followed here wherever it loses nothing."""

import array
import copy
from collections import UserString
from collections.abc import Callable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any

import torch

from torchferry.compat._policy import Answer, Parts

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
    if type(old) is not type(new):
        return False
    if isinstance(old, torch.Tensor):
        return old.is_cpu and new.is_cpu and old.dtype == new.dtype and torch.equal(old, new)
    if isinstance(old, Mapping):
        return _alike(list(old.items()), list(new.items()), owners)
    if isinstance(old, Sequence) and not isinstance(old, FLAT_SEQUENCES):
        return len(old) == len(new) and all(_alike(a, b, owners) for a, b in zip(old, new, strict=True))
    return bool(old == new)


def _reproduces(obj: Any, build: Callable[[list[Any]], Any], items: list[Any]) -> bool:
    """Whether building `obj` anew from its own items gives the same items and attributes."""
    try:
        twin = build(list(items))
        made = attributes(twin)
        kept = all(name in made and _alike(value, made[name], (obj, twin)) for name, value in attributes(obj).items())
        return kept and _alike(obj, twin)
    except Exception:
        return False


def adapt_mapping(mapping: Mapping[Any, Any], argument: Callable[[Any], Any]) -> Answer:
    """`argument(pairs)` is what the original passes to the class."""
    if not attributes(mapping):
        return None  # the walk gives the same without running the class's code
    entries = dict(mapping.items())

    def build(values: list[Any]) -> Any:
        cls: Any = type(mapping)
        return cls(argument(zip(entries, values, strict=True)))

    return (entries, build) if _reproduces(mapping, build, list(entries.values())) else None


def adapt_sequence(sequence: Sequence[Any], argument: Callable[[Any], Any]) -> Answer:
    """`argument(items)` is what the original passes to the class, unless that is a named tuple."""
    items = list(sequence)

    def build(values: list[Any]) -> Any:
        cls: Any = type(sequence)
        return cls(*values) if is_named_tuple(sequence) else cls(argument(values))

    return (items, build) if _reproduces(sequence, build, items) else None


def by_attributes(obj: object) -> Parts:
    """For a container that neither its class nor the walk can rebuild: a copy whose attributes are moved."""
    stored = attributes(obj)

    def build(values: list[Any]) -> Any:
        if not stored:
            return obj
        result = copy.copy(obj)
        for name, value in zip(stored, values, strict=True):
            object.__setattr__(result, name, value)
        return result

    return stored, build
