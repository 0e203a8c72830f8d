"""A prefetcher with `thread=True` or `thread=False`, which runs its source ahead of the loop."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torchferry import _C
from torchferry._adapters.cpython import is_own_iterator
from torchferry._loading.workers import HandOff, has_private_batches
from torchferry._transfer.preserve import preserve

# How long leaving a loop waits for the source's `next()`. Most have returned by then, and a stuck one stalls nobody.
_PATIENCE_SECONDS = 0.25


def is_stateful(source: object) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))


@dataclass(frozen=True)
class _SavedState:
    """A copy of a source's state, or the error that asking for it raised. Only a user who wants it gets that error."""

    state: Any = None
    error: Exception | None = None

    def get(self) -> Any:
        if self.error is not None:
            raise self.error
        return copy.deepcopy(self.state)


@dataclass
class _Cursor:
    """One epoch's iterator over a source, and the source's `state_dict` method if it has one."""

    iterator: Iterator[Any]
    state_dict: Callable[[], Any] | None


class _WeakCursor(Iterator[Any]):
    """The thread's reference to a cursor. It is weak, so that a source that refers to its epoch can be collected."""

    def __init__(self, cursor: _Cursor) -> None:
        self._cursor = weakref.ref(cursor)

    def __next__(self) -> Any:
        if (cursor := self._cursor()) is None:
            raise StopIteration
        return next(cursor.iterator)

    def save_state(self) -> _SavedState | None:
        if (cursor := self._cursor()) is None or cursor.state_dict is None:
            return None
        try:
            return _SavedState(copy.deepcopy(cursor.state_dict()))  # a source may hand out what it goes on to change
        except Exception as error:
            return _SavedState(error=error.with_traceback(None))

    def __del__(self) -> None:
        if (cursor := self._cursor()) is not None:
            cursor.iterator = iter(())  # a loader's workers end with the thread, even if the user keeps the epoch


class _Epoch(Iterator[Any]):
    def __init__(self, running: _C.Epoch, cursor: _Cursor, superseded: list[bool], keeps_batches: bool) -> None:
        self._running = running
        self._cursor = cursor
        self._superseded = superseded
        self._keeps_batches = keeps_batches
        self._ended = False

    def __next__(self) -> Any:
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
        return batch

    def close(self) -> None:
        """Stop, and wait until the source is no longer in use."""
        self._abandon()
        self._running.join(math.inf)

    def _abandon(self) -> None:
        if not self._ended:
            self._ended = True
            self._running.halt(self._keeps_batches)
            self._running.join(_PATIENCE_SECONDS)

    __del__ = _abandon


class RunAhead:
    """Starts the epochs of a prefetcher, one at a time."""

    def __init__(
        self, source: Iterable[Any], request: _C.Request, depth: int, totals: _C.PrefetchTotals, thread: bool
    ) -> None:
        self._source: Any = source
        self._request = request
        self._depth = depth
        self._totals = totals
        self._thread = thread
        self._keeps_batches = is_own_iterator(source)  # nothing would produce those that were read ahead again
        self._running: _C.Epoch | None = None
        self._superseded: list[bool] = []
        self._hand_off = HandOff(totals)

    def iterate(self) -> Iterator[Any]:
        source = self._source
        # A DataLoader with persistent workers hands out the same iterator again, so the last epoch must be over.
        self._supersede()
        if not self._keeps_batches:
            self._running = None
        cursor = _Cursor(self._hand_off.iterate(source), source.state_dict if is_stateful(source) else None)
        batches = _WeakCursor(cursor)
        self._running = _C.Epoch(
            self._request,
            batches,
            None if cursor.state_dict is None else batches.save_state,
            self._depth,
            self._thread,
            None if has_private_batches(source) else preserve,
            self._totals,
            self._running,
        )
        return _Epoch(self._running, cursor, self._superseded, self._keeps_batches)

    def _supersede(self) -> None:
        self.close()
        self._superseded.append(True)
        self._superseded = []

    def close(self) -> None:
        if self._running is not None:
            self._running.halt(self._keeps_batches)
            self._running.join(math.inf)

    def state_dict(self) -> Any:
        saved = None if self._running is None else self._running.source_state
        return self._hand_off.state_of(self._source) if saved is None else saved.get()

    def load_state_dict(self, state: Any) -> None:
        self._supersede()
        self._source.load_state_dict(state)
        self.forget_state()

    def forget_state(self) -> None:
        """Drops the batches that were read ahead, and the state that goes with them."""
        if self._running is not None:
            self._running.halt(keep_batches=False)
        self._running = None
