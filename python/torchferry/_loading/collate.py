"""The `collate_fn` that sends batches through shared memory."""

import copy
import functools
import inspect
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate, default_convert, get_worker_info

from torchferry import _C
from torchferry._adapters.torch.data import current_collate_call
from torchferry._loading import handoff

CollateFn = Callable[[Any], Any]

_serial_numbers = itertools.count()


class _Collate:
    """Stands in for the function that it wraps, attributes included."""

    __slots__ = ("__weakref__", "__wrapped__", "_serial_number")
    __wrapped__: CollateFn | None
    _serial_number: int  # tells apart the workers of two loaders that have the same seed

    def __init__(self, collate_fn: CollateFn | None, serial_number: int | None = None) -> None:
        object.__setattr__(self, "__wrapped__", collate_fn)
        object.__setattr__(self, "_serial_number", next(_serial_numbers) if serial_number is None else serial_number)
        weakref.finalize(self, _C.release_closed_segments).atexit = False  # usually just after its workers have ended

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fetcher, receiver = current_collate_call()
        is_outermost = getattr(fetcher, "collate_fn", None) is self
        collate_fn = self.__wrapped__
        if collate_fn is None:
            collate_fn = default_convert if is_outermost and not fetcher.auto_collation else default_collate
        worker = get_worker_info()
        # A worker that is a thread, as MONAI can make them, shares the loop's memory and pickles nothing.
        if worker is None or threading.current_thread() is not threading.main_thread():
            return collate_fn(*args, **kwargs)
        # Only a worker's queue turns a ticket back into a batch. Any other caller must get the batch itself.
        if not is_outermost:
            warnings.warn(
                "torchferry.collate speeds up nothing when another function calls it. Make it the outermost: "
                "collate_fn=torchferry.collate(your_function).",
                stacklevel=2,
            )
        elif receiver is not None:
            warnings.warn(
                f"The hand-off is off, and batches travel torch's slower way: {receiver} takes them from the loader's "
                "fetcher, and may read them.",
                stacklevel=1,
            )
        elif _can_share(os.getpid()):
            loader = hash((worker.seed - worker.id, self._serial_number)) % (1 << 64)
            return handoff.send(collate_fn, args[0], loader, worker.id, worker.num_workers)
        return collate_fn(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` also finds the class of a collator that this wraps."""
        wrapped = self.__wrapped__
        is_function = inspect.isfunction(wrapped) or inspect.ismethod(wrapped) or inspect.isbuiltin(wrapped)
        return _Collate if wrapped is None or is_function else type(wrapped)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return getattr(self.__wrapped__, "__dict__", {})

    def __copy__(self) -> "_Collate":
        return _Collate(copy.copy(self.__wrapped__))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Collate, (self.__wrapped__, self._serial_number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"torchferry.collate({self.__wrapped__!r})"


@functools.cache
def _can_share(pid: int) -> bool:
    if not (can := _C.can_share_segments()):
        warnings.warn(
            f"The loader cannot open /proc/{pid}/fd of its worker, so batches travel torch's slower way. Mount /proc, "
            "and choose the user before Python starts.",
            stacklevel=1,
        )
    return can


def collate(collate_fn: CollateFn | None = None) -> CollateFn:
    """Return a `collate_fn` with which a DataLoader's workers hand over their batches in reused shared memory.

    The loader then yields the same CPU batches as before, sooner, and they stay valid for as long as they are kept.
    Without workers nothing changes. `prefetch` does this by itself, so use it for a loader that other code iterates.

    Args:
        collate_fn: The function that the loader would otherwise get. By default it is torch's own.

    Raises:
        TypeError: `collate_fn` is not callable.

    Examples:
        >>> import torch, torchferry as ferry
        >>> loader = torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1, collate_fn=ferry.collate())
        >>> list(loader)
        [tensor([0, 1]), tensor([2, 3])]
    """
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable or None, but is {collate_fn!r}.")
    return collate_fn if isinstance(collate_fn, _Collate) else _Collate(collate_fn)
