import inspect
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from torchferry import _C
from torchferry._support.arguments import DType, SkipKeys, at_least
from torchferry._transfer.exit import register_exit_handler
from torchferry._transfer.preserve import preserve


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


class Sink:
    """Downloads objects in the background, and calls `write(obj_on_cpu, *args)` for each, in order, on its own thread.

    `write` gets the values that the object had at `put`, detached from autograd. An error in `write` names its item and
    is raised by the next `put`, `flush` or `close`, and later writes still run. What was accepted is written even if
    the sink is dropped or the program exits.

    Args:
        write: Gets final values. It must be an ordinary function, and not a coroutine or a generator.
        depth: How many objects may be pending, the one being written included, before `put` waits.
        dtype: As for `to`.
        skip_keys: As for `to`.
        pin_memory: As for `to`.

    Raises:
        TypeError, ValueError: An argument is invalid.

    Examples:
        >>> import torch, torchferry as ferry
        >>> with ferry.Sink(print) as sink:
        ...     sink.put(torch.ones(2, device="sim:0"), "at step 1")
        tensor([1., 1.]) at step 1
    """

    def __init__(
        self,
        write: Callable[..., object],
        *,
        depth: int = 4,
        dtype: DType = None,
        skip_keys: SkipKeys = (),
        pin_memory: bool = False,
    ) -> None:
        if not callable(write):
            raise TypeError(f"write must be callable, but is {write!r}.")
        if (
            inspect.iscoroutinefunction(write)
            or inspect.isasyncgenfunction(write)
            or inspect.isgeneratorfunction(write)
        ):
            raise TypeError(f"Calling {write!r} would not run its body. Pass a function that runs it to its end.")
        self._write = write
        self._request = _C.sink_request(dtype, skip_keys, bool(pin_memory), preserve)
        self._writer = _C.Writer(at_least(1, "depth", depth))
        register_exit_handler("Sink")

    def put(self, obj: Any, *args: Any) -> None:
        """Snapshot `obj`, and queue its write. `args` are passed as they are. If this raises, nothing was accepted.

        If the snapshots would take more than a small share of the device's free memory, this waits for the download.
        """
        self._writer.put(self._request, obj, self._write, args)

    def flush(self) -> None:
        """Wait until all that was accepted is written."""
        self._writer.flush()

    def close(self) -> None:
        """Flush, and accept no more. It may be repeated."""
        self._writer.close()

    def __enter__(self) -> "Sink":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.close()
        except Exception as failure:
            # Python does not chain an error that was raised on another thread.
            *_, first = _chain_of(failure)
            if all(first is not other for other in _chain_of(error)):
                first.__context__ = error
            raise
