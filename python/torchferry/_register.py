from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torchferry import _C
from torchferry._traced import registered

T = TypeVar("T")


def register(
    cls: type[T], flatten: Callable[[T], tuple[Iterable[Any], Any]], unflatten: Callable[[list[Any], Any], T]
) -> None:
    """Have instances of exactly `cls` entered: `flatten(obj) -> (children, context)`, `unflatten(children, context)`.

    This takes precedence over the class's own `to`, and replaces an earlier registration.

    Raises:
        TypeError: `cls` is not a class, or a function is not callable.
        ValueError: `cls` is a built-in container, a scalar type or `torch.Tensor`.

    >>> import torch, torchferry as ferry
    >>> class Box:
    ...     def __init__(self, content):
    ...         self.content = content
    >>> ferry.register(Box, lambda box: ([box.content], None), lambda children, _: Box(*children))
    >>> ferry.to(Box(torch.ones(1)), "sim:0").content.is_cpu
    False
    """
    _C.register(cls, flatten, unflatten)
    registered[cls] = (flatten, unflatten)
