import inspect
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from torchferry import _C
from torchferry._arguments import Device, DType, SkipKeys, at_least
from torchferry._collate import HandOff, unwrapped
from torchferry._exit import register_exit_handler
from torchferry._prepared import refuse_prepared, refuse_preparing
from torchferry._sharding import refuse_unsharded
from torchferry._source import Cursor, is_own_iterator, is_stateful

T = TypeVar("T")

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


class _Epoch(Iterator[T]):
    def __init__(self, running: _C.Epoch, cursor: Cursor, superseded: list[bool], keeps_batches: bool) -> None:
        self._running = running
        self._cursor = cursor
        self._superseded = superseded
        self._keeps_batches = keeps_batches
        self._ended = False

    def __next__(self) -> T:
        if self._superseded and not self._ended:
            raise RuntimeError("This iterator was stopped when its prefetcher was iterated again, or loaded a state.")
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
            self._running.halt(self._keeps_batches)
            self._running.join(PATIENCE_SECONDS)

    __del__ = _abandon


class Prefetcher(Generic[T]):
    """An iterable of batches that are already on their device, from `prefetch`. One epoch runs at a time.

    It has `len`, `state_dict` and `load_state_dict` where its source has. Leaving a `with` block calls `close`.
    """

    def __init__(self, source: Iterable[T], request: _C.SnapshotRequest, depth: int, thread: bool) -> None:
        self._source = source
        self._request = request
        self._depth = depth
        self._thread = thread
        self._keeps_batches = is_own_iterator(source)  # nothing would produce those that were read ahead again
        self._running: _C.Epoch | None = None
        self._superseded: list[bool] = []
        self._hand_off = HandOff()
        self._totals = _C.PrefetchTotals()

    def __iter__(self) -> Iterator[T]:
        source: Any = self._source
        refuse_unsharded(source)
        # A DataLoader with persistent workers hands out the same iterator again, so the last epoch must be over.
        self._supersede()
        if not self._keeps_batches:
            self._running = None
        cursor = Cursor(self._hand_off.iterate(source), source.state_dict if is_stateful(source) else None)
        self._running = _C.Epoch(self._request, *cursor.lend(), self._depth, self._thread, self._totals, self._running)
        return _Epoch(self._running, cursor, self._superseded, self._keeps_batches)

    def _supersede(self) -> None:
        self.close()
        self._superseded.append(True)
        self._superseded = []

    def close(self) -> None:
        """Stop the current epoch, and wait until the source is no longer in use. A new epoch may follow."""
        if self._running is not None:
            self._running.halt(self._keeps_batches)
            self._running.join(math.inf)

    def _discard(self, patience: float) -> None:
        """As `close`, but drops the batches that were read ahead, and waits for at most `patience` seconds."""
        if self._running is not None:
            self._running.halt(keep_batches=False)
            self._running.join(patience)

    def __enter__(self) -> "Prefetcher[T]":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def stats(self) -> PrefetchStats:
        return PrefetchStats(*self._totals.read())

    if TYPE_CHECKING:  # at run time, a prefetcher has these only if its source has

        def __len__(self) -> int: ...
        def state_dict(self) -> Any: ...
        def load_state_dict(self, state: Any) -> None: ...

    else:

        @property
        def __class__(self):
            """accelerate's `prepare` asks only whether this is a DataLoader, and would hand it back unsharded."""
            refuse_preparing(inspect.currentframe().f_back)
            return type(self)

    def __getattr__(self, name: str) -> Any:
        if name in FORWARDED:
            return getattr(self._source, name)
        refuse_preparing(inspect.currentframe().f_back)  # type: ignore[union-attr]
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(f"A prefetcher has {name} only if its source has state_dict and load_state_dict.")
        raise AttributeError(
            f"A prefetcher has no attribute {name!r}. It forwards only {', '.join(sorted(FORWARDED))}."
        )


class _SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self._source))

    def __bool__(self) -> bool:
        return True  # a DataLoader over an iterable dataset has a `__len__` that raises


class _StatefulPrefetcher(Prefetcher[T]):
    def state_dict(self) -> Any:
        """Return the source's own state as of the last batch that the loop received, or raise what the source did."""
        saved = None if self._running is None else self._running.source_state
        return self._hand_off.state_of(self._source) if saved is None else saved.get()

    def load_state_dict(self, state: Any) -> None:
        """Stop the current epoch, drop the batches that were read ahead, and load `state` into the source."""
        self._supersede()
        cast(Any, self._source).load_state_dict(state)
        self._discard(math.inf)
        self._running = None


class _SizedStatefulPrefetcher(_SizedPrefetcher[T], _StatefulPrefetcher[T]):
    pass


def _class_for(source: Iterable[T]) -> type[Prefetcher[T]]:
    if is_stateful(source):
        return _SizedStatefulPrefetcher if isinstance(source, Sized) else _StatefulPrefetcher
    return _SizedPrefetcher if isinstance(source, Sized) else Prefetcher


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
        A `Prefetcher`, which can be iterated once per epoch. If `iterable` is its own iterator, each epoch continues
        with the batches that the last one had read ahead.

    Raises:
        TypeError, ValueError: An argument is invalid, or `iterable` reads a loader that accelerate has prepared.

    >>> import torch, torchferry as ferry
    >>> loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, num_workers=1)
    >>> [batch.sum().item() for batch in ferry.prefetch(loader, "sim:0")]
    [1, 5]
    """
    refuse_prepared(unwrapped(iterable))
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"prefetch needs an iterable, but got a {type(iterable).__name__}.")
    request = _C.SnapshotRequest(device, dtype, skip_keys, bool(packed), bool(thread))
    register_exit_handler("prefetch")
    return _class_for(iterable)(iterable, request, at_least(1, "depth", depth), bool(thread))
