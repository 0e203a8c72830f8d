import math
import threading
from typing import Generic, TypeVar

from torchferry import _C
from torchferry._arguments import Device, DType, SkipKeys
from torchferry._exit import register_exit_handler

T = TypeVar("T")


class Transfer(Generic[T]):
    """A move that is under way, from `to_async`. Dropping it unfinished is safe."""

    def __init__(self, transfer: _C.Transfer) -> None:
        self._transfer = transfer
        self._lock = threading.Lock()
        self._outcome: tuple[T] | BaseException | None = None

    def done(self) -> bool:
        """Whether the copies have ended. It never waits for them."""
        with self._lock:
            return self._transfer.done()

    def result(self, timeout: float | None = None) -> T:
        """Return the moved object: final on the host, or ordered on the caller's current stream.

        Only a download waits here, and raises `TimeoutError` after `timeout` seconds. The call may be repeated.
        """
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, but is NaN.")
        if not self._transfer.wait(math.inf if timeout is None else timeout):
            raise TimeoutError(f"The transfer did not finish within {timeout} s.")
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = (self._transfer.finish(),)
                except BaseException as error:
                    self._outcome = error
                    raise
            elif isinstance(self._outcome, BaseException):
                raise self._outcome
            else:
                self._transfer.order_on_current_stream()
            return self._outcome[0]


def to_async(
    obj: T, device: Device, *, dtype: DType = None, skip_keys: SkipKeys = (), packed: bool = False
) -> Transfer[T]:
    """Start moving `obj` to `device`, and return without waiting. The arguments are those of `to`.

    What moves has the values of this moment, in stream order, whatever is done to the sources next. A download keeps
    a snapshot on the device until it has drained, and happens at once if there is no memory for that.

    Returns a `Transfer`, and raises what `to` raises. An error that comes later is raised by `Transfer.result`.

    >>> import torch, torchferry as ferry
    >>> ferry.to_async([torch.ones(2, device="sim:0")], "cpu").result()
    [tensor([1., 1.])]
    """
    register_exit_handler("to_async")
    return Transfer(_C.Transfer(obj, device, dtype, skip_keys, bool(packed)))
