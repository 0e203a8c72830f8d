from typing import TypeVar

from torch.compiler import is_dynamo_compiling

from torchferry import _C
from torchferry._adapters.torch.dynamo import graph_break
from torchferry._support.arguments import Device, DType, SkipKeys
from torchferry._transfer.traced import traced_to

T = TypeVar("T")


def to(
    obj: T,
    device: Device,
    *,
    dtype: DType = None,
    non_blocking: bool | None = None,
    skip_keys: SkipKeys = (),
    packed: bool = False,
    out: T | None = None,
    pin_memory: bool = False,
) -> T:
    """Return `obj` with every tensor in it on `device`. The input is not changed.

    On the host the result's values are final, and on a device they are ordered on the caller's current stream.

    Args:
        obj: A tensor, or any nesting of tuples, lists, deques, mappings, dataclasses and registered types.
        device: Whatever `torch.device` takes. Without an index it is the calling thread's current device.
        dtype: A floating-point type for all floating-point tensors, or `{key: dtype}` for those under the keys.
        non_blocking: How an upload behaves. With `None` the sources may be overwritten on return, and it waits for
            compute only if a queued copy may still write a pinned one. With `True` the device reads pinned sources
            after the caller's queued work, and the caller leaves them alone until then. With `False` it is complete
            on return.
        skip_keys: Keys and field names whose values stay as they are, at any depth.
        packed: Let small results be slices of one buffer, which is faster. Clone one before saving or resizing it.
        out: A structure with tensors on `device` at the same paths, of the same shapes and dtypes. They are filled
            after the work that is queued on the caller's stream. `out` also gets the other values, and is returned.
        pin_memory: For a move to the CPU, put the results in pinned memory, which the device writes directly.

    Raises:
        TypeError, ValueError: An argument is invalid, or `obj` has a cycle or a container that cannot be rebuilt.
            A ValueError also says that `out` does not match, and then nothing has been written.
        RuntimeError: The device does not exist, or a copy has failed. The message gives the tensor's path.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.to({"boxes": [torch.ones(2, 4)], "name": "cat"}, "sim:0")["boxes"][0].device
        device(type='sim', index=0)
    """
    if is_dynamo_compiling():
        if out is None and not pin_memory:
            return traced_to(obj, device, dtype, non_blocking, skip_keys, packed)
        graph_break()
    if out is not None:
        if pin_memory:
            raise ValueError("pin_memory cannot be combined with out, whose tensors exist already. Pin those instead.")
        _C.to_out(obj, device, dtype, non_blocking, skip_keys, out)
        return out
    return _C.to(obj, device, dtype, non_blocking, skip_keys, packed, pin_memory)
