"""Takes the place of a loader that `Prefetch(thread=...)` runs ahead."""

from collections.abc import Callable, Iterator
from typing import Any

from torchferry._run_ahead import RunAhead, is_stateful


class _LateEpoch(Iterator[Any]):
    """Starts with its first batch, because Lightning sets a sampler's epoch after it has called `iter`."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._start()
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)


class LoaderAhead:
    """Has the attributes of `loader`. It reads at most `limit` batches per epoch, so that a stream loses none there."""

    loader: Any
    _epochs: RunAhead
    _limit: int | None
    _is_active: Callable[[], bool]

    def __init__(self, loader: Any, epochs: RunAhead, limit: int | None, is_active: Callable[[], bool]) -> None:
        vars(self).update(loader=loader, _epochs=epochs, _limit=limit, _is_active=is_active)

    def __iter__(self) -> Iterator[Any]:
        if self._is_active():
            return _LateEpoch(lambda: self._epochs.iterate(self._limit))
        self._epochs.forget_state()  # a CombinedLoader of the user's has kept this for a later run
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.loader]),)  # a copy is the loader itself


class _StatefulLoaderAhead(LoaderAhead):
    def state_dict(self) -> Any:
        return self._epochs.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._epochs.load_state_dict(state)


def loader_ahead(loader: Any, epochs: RunAhead, limit: int | None, is_active: Callable[[], bool]) -> LoaderAhead:
    return (_StatefulLoaderAhead if is_stateful(loader) else LoaderAhead)(loader, epochs, limit, is_active)
