import math
import weakref
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from torchferry import _C
from torchferry._arguments import Device, DType, SkipKeys, positive
from torchferry._collate import HandOff
from torchferry._exit import register_exit_handler
from torchferry._sharding import refuse_unsharded

T = TypeVar("T")

# Not `state_dict`: the source is ahead of the loop, so resuming from its state would skip batches.
FORWARDED = frozenset({"dataset", "sampler", "batch_sampler", "batch_size", "set_epoch"})
# How long leaving a loop waits for the source's `next()`. Most have returned by then, and a stuck one stalls nobody.
PATIENCE_SECONDS = 0.25


@dataclass(frozen=True)
class PrefetchStats:
    """Totals over all epochs. If both waits are small beside the loop's run time, compute is the bottleneck."""

    batches: int
    source_wait: float
    """Seconds that the loop waited while the source was producing a batch."""
    copy_wait: float
    """Seconds that the loop waited for staging, for a download, or for a batch to be put together."""


@dataclass
class _Holder:
    iterator: Iterator[Any]


class _Borrowed(Iterator[Any]):
    """The thread's weak reference to the iterator, so that a source that refers to its epoch can be collected."""

    def __init__(self, holder: _Holder) -> None:
        self._holder = weakref.ref(holder)

    def __next__(self) -> Any:
        return next(getattr(self._holder(), "iterator", iter(())))

    def __del__(self) -> None:
        if holder := self._holder():
            holder.iterator = iter(())  # a loader's workers end with the thread, even if the user keeps the epoch


class _Epoch(Iterator[T]):
    def __init__(self, running: _C.Epoch, source: _Holder, superseded: list[bool]) -> None:
        self._running = running
        self._source = source
        self._superseded = superseded
        self._ended = False

    def __next__(self) -> T:
        if self._superseded and not self._ended:
            raise RuntimeError("This iterator was stopped when its prefetcher was iterated again.")
        try:
            batch = self._running.next(self)
        except BaseException as error:
            self._abandon()
            if isinstance(error, StopIteration):
                raise RuntimeError("Moving a batch raised StopIteration.") from error
            raise
        if batch is self:
            self._abandon()
            raise StopIteration
        return cast(T, batch)

    def close(self) -> None:
        """Stop, and wait until the source is no longer in use."""
        self._abandon()
        self._running.join(math.inf)

    def _abandon(self) -> None:
        if not self._ended:
            self._ended = True
            self._running.stop()
            self._running.join(PATIENCE_SECONDS)

    __del__ = _abandon


class Prefetcher(Generic[T]):
    """An iterable of batches that are already on their device, from `prefetch`. One epoch runs at a time."""

    def __init__(self, source: Iterable[T], request: _C.SnapshotRequest, depth: int, thread: bool) -> None:
        self._source = source
        self._request = request
        self._depth = depth
        self._thread = thread
        self._running: _C.Epoch | None = None
        self._superseded: list[bool] = []
        self._hand_off = HandOff()
        self._totals = _C.PrefetchTotals()

    def __iter__(self) -> Iterator[T]:
        refuse_unsharded(self._source)
        # A DataLoader with persistent workers hands out the same iterator again, so the last epoch must be over.
        self.close()
        self._superseded.append(True)
        self._running, self._superseded = None, []
        source = _Holder(self._hand_off.iterate(self._source))
        self._running = _C.Epoch(self._request, _Borrowed(source), self._depth, self._thread, self._totals)
        return _Epoch(self._running, source, self._superseded)

    def close(self) -> None:
        """Stop the current epoch, and wait until the source is no longer in use. A new epoch may follow."""
        if self._running is not None:
            self._running.stop()
            self._running.join(math.inf)

    def stats(self) -> PrefetchStats:
        return PrefetchStats(*self._totals.read())

    if TYPE_CHECKING:  # at run time, only a prefetcher over a sized source has it

        def __len__(self) -> int: ...

    def __getattr__(self, name: str) -> Any:
        if name in FORWARDED:
            return getattr(self._source, name)
        raise AttributeError(
            f"A prefetcher has no attribute {name!r}. It forwards only {', '.join(sorted(FORWARDED))}."
        )


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self._source))

    def __bool__(self) -> bool:
        return True  # a DataLoader over an iterable dataset has a `__len__` that raises


def _is_prepared_by_accelerate(source: object) -> bool:
    return any(
        base.__name__ == "DataLoaderStateMixin" and base.__module__.startswith("accelerate.")
        for base in type(source).__mro__
    )


def prefetch(
    iterable: Iterable[T],
    device: Device,
    *,
    depth: int = 2,
    thread: bool = True,
    dtype: DType = None,
    skip_keys: SkipKeys = (),
    packed: bool = False,
) -> Prefetcher[T]:
    """Iterate over `iterable` with each batch on `device`, copying the next ones while the loop computes.

    Each batch is ordered on the stream that is current when it is taken. The source may refill its tensors and
    containers, and its error arrives in its place.

    Args:
        iterable: Any iterable. A DataLoader needs no `pin_memory`, and its workers hand over their batches in reused
            shared memory, as with `collate`.
        device: As for `to`; a missing index is filled in now.
        depth: How many batches to stay ahead.
        thread: Whether to pull the source on a background thread. Without one, random numbers are drawn in a
            reproducible order, and the copies still overlap compute.
        dtype: As for `to`.
        skip_keys: As for `to`.
        packed: As for `to`.

    Returns:
        A `Prefetcher`, which can be iterated once per epoch.

    Raises:
        TypeError, ValueError: An argument is invalid, or `iterable` is a loader that accelerate has prepared.

    >>> import torch, torchferry as ferry
    >>> loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=1)
    >>> [batch.sum().item() for batch in ferry.prefetch(loader, "sim:0")]
    [1, 5]
    """
    if _is_prepared_by_accelerate(iterable):
        raise TypeError(
            "prefetch cannot wrap a loader that accelerate has prepared: reading ahead would set its end-of-epoch "
            "flag early, which breaks gradient accumulation and gather_for_metrics. Iterate over the prepared loader "
            "itself after torchferry.compat.install(), or prefetch a loader that you shard with a DistributedSampler."
        )
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch needs an iterable, but got a {type(iterable).__name__}.")
    request = _C.SnapshotRequest(device, dtype, skip_keys, bool(packed), bool(thread))
    register_exit_handler("prefetch")
    kind = _SizedPrefetcher if isinstance(iterable, Sized) else Prefetcher
    return kind(iterable, request, positive("depth", depth), bool(thread))
