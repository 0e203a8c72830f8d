"""Tells the walk which classes it may enter beyond the built-in containers."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torchferry import _C
from torchferry._adapters.batches import adapter_for
from torchferry._transfer.traced import registered

T = TypeVar("T")

_C.set_adapter_lookup(adapter_for)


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

    >>> import torch, torchferry as ferry
    >>> @ferry.register
    ... class Box:
    ...     def __init__(self, content):
    ...         self.content = content
    >>> ferry.to(Box(torch.ones(1)), "sim:0").content.is_cpu
    False
    """
    _C.register(cls, flatten, unflatten)
    if flatten is None or unflatten is None:
        registered.pop(cls, None)
    else:
        registered[cls] = (flatten, unflatten)
    return cls
