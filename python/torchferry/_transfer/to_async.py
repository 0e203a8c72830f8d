import math
from typing import Generic, TypeVar, cast

from torchferry import _C
from torchferry._support.arguments import Device, DType, SkipKeys
from torchferry._transfer.exit import register_exit_handler

T = TypeVar("T")


class Transfer(Generic[T]):
    """A move that is under way, from `to_async`. Dropping it unfinished is safe."""

    def __init__(self, transfer: _C.Transfer) -> None:
        self._transfer = transfer

    def done(self) -> bool:
        """Whether the copies have ended. It never waits for them."""
        return self._transfer.done()

    def result(self, timeout: float | None = None) -> T:
        """Return the moved object: final on the host, or ordered on the caller's current stream.

        Only a download waits here, and raises `TimeoutError` after `timeout` seconds. The call may be repeated, also
        after Ctrl-C or an error such as a lack of memory: nothing is lost.
        """
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, but is NaN.")
        if not self._transfer.wait(math.inf if timeout is None else timeout):
            raise TimeoutError(f"The transfer did not finish within {timeout} s.")
        return cast(T, self._transfer.result())


def to_async(
    obj: T,
    device: Device,
    *,
    dtype: DType = None,
    skip_keys: SkipKeys = (),
    packed: bool = False,
    pin_memory: bool = False,
) -> Transfer[T]:
    """Start moving `obj` to `device`, and return without waiting. The arguments are those of `to`.

    What moves has the values of this moment, in stream order, whatever is done to the sources next. A download keeps
    a snapshot on the device until it has drained, and happens at once if there is no memory for that.

    Returns a `Transfer`, and raises what `to` raises. An error that comes later is raised by `Transfer.result`.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.to_async([torch.ones(2, device="sim:0")], "cpu").result()
        [tensor([1., 1.])]
    """
    register_exit_handler("to_async")
    return Transfer(_C.Transfer(obj, device, dtype, skip_keys, bool(packed), bool(pin_memory)))
