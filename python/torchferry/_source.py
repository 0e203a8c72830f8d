"""A prefetcher's source, as the thread that reads ahead sees it."""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchferry._prepared import refuse_prepared, running_loaders


def is_stateful(source: object) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))


def _return_self(self: object) -> object:
    return self


def is_own_iterator(source: object) -> bool:
    """Whether `iter(source)` is `source`, where it had stopped. An `__iter__` that does anything else may rewind."""
    if not isinstance(source, Iterator):
        return False
    method = type(source).__iter__
    if inspect.isfunction(method):
        return method.__code__.co_code == _return_self.__code__.co_code
    return iter(source) is source


@dataclass(frozen=True)
class SavedState:
    """A copy of a source's state, or the error that asking for it raised. Only a user who wants it gets that error."""

    state: Any = None
    error: Exception | None = None

    def get(self) -> Any:
        if self.error is not None:
            raise self.error
        return copy.deepcopy(self.state)


@dataclass
class Cursor:
    """One epoch's iterator over a source, and the source's `state_dict` method if it has one."""

    iterator: Iterator[Any]
    state_dict: Callable[[], Any] | None
    outlives_epoch: bool = False  # another `_C.Epoch` may go on with the same iterator

    def save_state(self) -> SavedState:
        assert self.state_dict is not None
        try:
            return SavedState(copy.deepcopy(self.state_dict()))  # a source may hand out what it goes on to change
        except Exception as error:
            return SavedState(error=error.with_traceback(None))

    def lend(self) -> tuple[Iterator[Any], Callable[[], SavedState | None] | None]:
        """Returns the iterator and the state reader for a `_C.Epoch`. They work for as long as this cursor lives."""
        borrowed = _Borrowed(self)
        return borrowed, None if self.state_dict is None else borrowed.save_state


class _Borrowed(Iterator[Any]):
    """The thread's weak reference to a cursor, so that a source that refers to its epoch can be collected."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = weakref.ref(cursor)
        self._loaders: object = None

    def __next__(self) -> Any:
        if (cursor := self._cursor()) is None:
            raise StopIteration
        batch = next(cursor.iterator)
        if (loaders := running_loaders()) is not self._loaders:  # a wrapper may start a prepared loader at any time
            self._loaders = loaders
            refuse_prepared(cursor.iterator)
        return batch

    def save_state(self) -> SavedState | None:
        cursor = self._cursor()
        return None if cursor is None else cursor.save_state()

    def __del__(self) -> None:
        if (cursor := self._cursor()) is not None and not cursor.outlives_epoch:
            cursor.iterator = iter(())  # a loader's workers end with the thread, even if the user keeps the epoch
