"""Copies the values that a snapshot does not move, for a `Sink` and for a source that is run ahead."""

import array
import copy
import functools
import sys
import types
from typing import Any, Literal

import torch

from torchferry._support.library import package_of
from torchferry._support.rules import Opened
from torchferry._transfer.register import rule_for

_CONSTANTS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, torch.dtype, torch.layout, slice)


@functools.lru_cache(maxsize=256)
def _is_constant(cls: Any) -> bool:
    """Standard classes that are hashed by value never change. Others may hash a key, and change the rest."""
    package = package_of(cls.__hash__)  # a method that is written in C has none
    is_standard = not package or package in sys.stdlib_module_names
    has_hash_by_value = is_standard and cls.__hash__ not in (None, object.__hash__)
    if cls is memoryview or (cls.__module__ == "numpy" and hasattr(cls, "__setitem__")):
        return False  # a view, as a row of a structured array is
    return has_hash_by_value or cls in (object, types.EllipsisType) or issubclass(cls, _CONSTANTS)


def _is_array(cls: type) -> bool:
    """Whether its instances are data and nothing else, as NumPy's arrays, pandas' tables and PIL's images are."""
    return issubclass(cls, bytearray | set | array.array) or any(
        hasattr(cls, name) for name in ("__array__", "__array_interface__")
    )


def preserve(obj: Any) -> Opened | Literal[False] | None:
    """How the walk gets a copy of an object that it does not enter. None if it needs none, and False if there is none.

    Any other object may be a handle, such as an environment or a logger, so a copy of it could be as wrong as none.
    """
    cls: Any = type(obj)
    if _is_constant(cls):
        return None
    if (rule := rule_for(cls, True)) is not None and rule.opener is not None:
        return opened if isinstance(opened := rule.opener(obj, None, True), Opened) else False
    if not _is_array(cls):
        return False
    try:
        duplicate = copy.deepcopy(obj)
    except (TypeError, copy.Error):  # such as a view of an open file
        return False
    return Opened([], lambda _: duplicate, is_stale=True)
