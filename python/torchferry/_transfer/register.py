"""Tells the walk which classes it may enter beyond the built-in containers."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from torchferry import _C
from torchferry._adapters import library_rule_for
from torchferry._support.rules import ATTRIBUTES, Opened, Rule
from torchferry._transfer import own_to

T = TypeVar("T")

_BUILT_IN = (list, tuple, dict, torch.Tensor, int, float, bool, str, bytes, type(None))

with_functions: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}
_by_attributes: set[type] = set()


def _open_registered(obj: Any, device: torch.device | None, snapshot: bool) -> Opened:
    flatten, unflatten = with_functions[type(obj)]
    parts = flatten(obj)
    if not isinstance(parts, tuple | list) or len(parts) != 2:
        raise TypeError(f"The flatten registered for {type(obj).__name__} must return (children, context)")
    children, context = parts
    return Opened(list(children), lambda moved: unflatten(moved, context), constants=context)


def registered_rule_for(cls: type) -> Rule | None:
    if cls in with_functions:
        return Rule(_C.Handling.OPEN_BY_USER, _open_registered)
    return None if _by_attributes.isdisjoint(cls.__mro__) or issubclass(cls, torch.Tensor) else ATTRIBUTES


def rule_for(cls: type, is_leaf: bool) -> Rule | None:
    """torchferry's own rules: the user's first, and then those for other libraries."""
    return registered_rule_for(cls) or library_rule_for(cls, is_leaf)


_C.set_native_rules(rule_for, own_to.move, own_to.snapshot)


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]] | None = None,
    unflatten: Callable[[list[Any], Any], T] | None = None,
) -> type[T]:
    """Have instances of `cls` entered, so that their tensors move with the rest of a batch.

    Without functions, the attributes of `cls` and of its subclasses are entered, and no constructor runs. With
    `flatten(obj) -> (children, context)` and `unflatten(children, context)`, it holds for exactly `cls`. Either takes
    precedence over the class's own `to`, and replaces an earlier registration.

    Returns:
        `cls`, so this also works as a decorator.

    Raises:
        TypeError: `cls` is not a class, a function is not callable, or only one is given.
        ValueError: `cls` is a built-in container, a scalar type or `torch.Tensor`. Without functions, also if it is a
            tensor subclass or has no attributes to enter.

    Examples:
        >>> import torch, torchferry as ferry
        >>> @ferry.register
        ... class Box:
        ...     def __init__(self, content):
        ...         self.content = content
        >>> ferry.to(Box(torch.ones(1)), "sim:0").content.is_cpu
        False
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, but got {cls!r}.")
    if not (flatten is None and unflatten is None) and not (callable(flatten) and callable(unflatten)):
        raise TypeError("flatten and unflatten must both be callable, or both be left out.")
    if cls in _BUILT_IN:
        raise ValueError(
            f"The handling of {cls.__name__} is built in and cannot be replaced. Register a subclass instead."
        )
    if flatten is not None and unflatten is not None:
        with_functions[cls] = flatten, unflatten
        _by_attributes.discard(cls)
    elif _C.may_hold_data(cls) and not issubclass(cls, torch.Tensor):
        _by_attributes.add(cls)
        with_functions.pop(cls, None)
    else:
        raise ValueError(
            f"The attributes of a {cls.__name__} cannot be entered. Register it with a flatten and an unflatten "
            "function."
        )
    return cls
