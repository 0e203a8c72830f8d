from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry._arguments import Device, DType, SkipKeys
from torchferry._traced import registered, traced_to

T = TypeVar("T")


def to(
    obj: T,
    device: Device,
    *,
    dtype: DType = None,
    non_blocking: bool | None = None,
    skip_keys: SkipKeys = (),
    packed: bool = False,
) -> T:
    """Return `obj` with every tensor in it on `device`. The input is not changed.

    On the host the result's values are final, and on a device they are ordered on the caller's current stream.

    Args:
        obj: A tensor, or any nesting of tuples, lists, deques, mappings, dataclasses and registered types.
        device: Whatever `torch.device` takes. Without an index it is the calling thread's current device.
        dtype: A floating-point type for all floating-point tensors, or `{key: dtype}` for those under the keys.
        non_blocking: How an upload behaves. With `None` it never waits for compute, and the sources may be
            overwritten on return. With `True` the device reads pinned sources after the caller's queued work, and
            the caller leaves them alone until then. With `False` it is complete on return.
        skip_keys: Keys and field names whose values stay as they are, at any depth.
        packed: Let small results be slices of one buffer, which is faster. Clone one before saving or resizing it.
    """
    if is_dynamo_compiling():
        return traced_to(obj, device, dtype, non_blocking, skip_keys, packed)
    return _C.to(obj, device, dtype, non_blocking, skip_keys, packed)


def register(
    cls: type[T], flatten: Callable[[T], tuple[Iterable[Any], Any]], unflatten: Callable[[list[Any], Any], T]
) -> None:
    """Have instances of exactly `cls` entered: `flatten(obj) -> (children, context)`, `unflatten(children, context)`.

    This takes precedence over the class's own `to`, and replaces an earlier registration.
    """
    _C.register(cls, flatten, unflatten)
    registered[cls] = (flatten, unflatten)
