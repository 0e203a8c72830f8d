"""The `collate_fn` that sends batches through shared memory, and how `prefetch` lends it to a DataLoader."""

import contextlib
import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert, get_worker_info

from torchferry import _C, _handoff
from torchferry._private_torch import collate_fn_of, fetcher_of, is_loader_iterator, is_worker_loop

CollateFn = Callable[[Any], Any]


class _Collate:
    """Stands in for the function that it wraps, attributes included."""

    __wrapped__: CollateFn | None

    def __init__(self, collate_fn: CollateFn | None) -> None:
        vars(self)["__wrapped__"] = collate_fn
        weakref.finalize(self, _C.release_closed_segments).atexit = False  # usually just after its workers have ended

    def __call__(self, samples: Any) -> Any:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        fetcher = fetcher_of(caller)
        is_outermost = getattr(fetcher, "collate_fn", None) is self
        collate_fn = self.__wrapped__
        if collate_fn is None:
            collate_fn = default_convert if is_outermost and not fetcher.auto_collation else default_collate
        if get_worker_info() is not None and not is_outermost:
            warnings.warn(
                "torchferry.collate speeds up nothing when another function calls it. Make it the outermost: "
                "collate_fn=torchferry.collate(your_function).",
                stacklevel=2,
            )
        # Only a worker's queue turns a ticket back into a batch. Any other caller must get the batch itself.
        if not (is_outermost and is_worker_loop(caller.f_back) and _can_share(os.getpid())):
            return collate_fn(samples)
        return _handoff.send(collate_fn, samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Collate, (self.__wrapped__,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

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

    >>> import torch, torchferry as ferry
    >>> loader = torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1, collate_fn=ferry.collate())
    >>> list(loader)
    [tensor([0, 1]), tensor([2, 3])]
    """
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable or None, but is {collate_fn!r}.")
    return collate_fn if isinstance(collate_fn, _Collate) else _Collate(collate_fn)


@contextlib.contextmanager
def _collating_through_ferry(loader: DataLoader[Any]) -> Iterator[None]:
    """A loader reads its `collate_fn` only when it starts workers, so the user's own can be put back after that."""
    attributes = vars(loader)
    own = attributes["collate_fn"]
    ours = attributes["collate_fn"] = collate(own)
    try:
        yield
    finally:
        if attributes["collate_fn"] is ours:
            attributes["collate_fn"] = own


def unwrapped(source: Any) -> Any:
    """What a progress bar or Fabric's wrapper iterates over, or else `source` itself."""
    for base in type(source).__mro__:
        if (base.__module__, base.__name__) == ("tqdm.std", "tqdm"):
            return unwrapped(source.iterable)
        if base.__name__ == "_FabricDataLoader":
            return unwrapped(source._dataloader)
    return source


def worker_loader(source: object) -> DataLoader[Any] | None:
    """The DataLoader that `source` is or wraps, if that has workers."""
    loader = unwrapped(source)
    has_workers = isinstance(loader, DataLoader) and vars(loader).get("num_workers") and "collate_fn" in vars(loader)
    return loader if has_workers else None


class HandOff:
    """Starts the epochs of a prefetcher's source, with the hand-off if the source is a DataLoader with workers."""

    def __init__(self) -> None:
        self._checked = False

    @staticmethod
    def state_of(source: Any) -> Any:
        """`source.state_dict()`, for which a stateful loader starts the workers of its next epoch."""
        loader = worker_loader(source)
        with contextlib.nullcontext() if loader is None else _collating_through_ferry(loader):
            return source.state_dict()

    def iterate(self, source: Iterable[Any]) -> Iterator[Any]:
        if (loader := worker_loader(source)) is None:
            return iter(source)
        received = _handoff.batches_received
        with _collating_through_ferry(loader):
            batches = iter(source)
        return self._rest_of_epoch(loader, batches, received)

    def _rest_of_epoch(self, loader: DataLoader[Any], batches: Iterator[Any], received: int) -> Iterator[Any]:
        # A subclass whose `__iter__` is a generator starts its workers with the first batch.
        with contextlib.nullcontext() if is_loader_iterator(batches) else _collating_through_ferry(loader):
            try:
                first = [next(batches)]  # in a list, so that this frame can let go of it when it yields
            except StopIteration:
                return
        has_hand_off = any(isinstance(function, _Collate) for function in (loader.collate_fn, collate_fn_of(batches)))
        if not self._checked and not has_hand_off and _handoff.batches_received == received:
            warnings.warn(
                f"The workers of this {type(loader).__name__} were not started by prefetch, so their batches travel "
                "torch's slower way. Give the loader collate_fn=torchferry.collate(your_function).",
                stacklevel=1,
            )
        self._checked = True
        yield first.pop()
        with contextlib.suppress(StopIteration):
            while True:  # a `for` would call `iter(batches)`, which starts some loaders' epoch again
                yield next(batches)
