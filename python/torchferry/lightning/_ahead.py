"""Takes the place of a loader that `Prefetch(thread=...)` runs ahead."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torchferry._loading.run_ahead import RunAhead, is_stateful


class _Share:
    """The batches of a loader's current epoch that the loop is sure to take. A stream would lose any others."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.batches: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __getattr__(self, name: str) -> Any:
        if name not in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)


class _Epoch(Iterator[Any]):
    """Runs ahead from its first batch on, because Lightning sets a sampler's epoch after it has called `iter`."""

    def __init__(self, batches: Iterator[Any], run_ahead: Callable[[Iterator[Any]], tuple[Iterator[Any], float]]):
        self._batches = batches
        self._run_ahead = run_ahead
        self._ahead: Iterator[Any] | None = None
        self._left = math.inf

    def __next__(self) -> Any:
        if self._ahead is None:
            self._ahead, self._left = self._run_ahead(self._batches)
        self._left -= 1
        if self._left >= 0:
            return next(self._ahead)
        next(self._ahead, None)  # its end, after which the state is the loader's own again
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)


class LoaderAhead:
    """Has the attributes of `loader`. `sure_batches` says how many the loop will take, if there are so many."""

    loader: Any
    _share: _Share
    _epochs: RunAhead
    _sure_batches: Callable[[], float]

    def __init__(self, loader: Any, run_ahead: Callable[[Any], RunAhead], sure_batches: Callable[[], float]) -> None:
        share = _Share(loader)
        vars(self).update(loader=loader, _share=share, _epochs=run_ahead(share), _sure_batches=sure_batches)

    def __iter__(self) -> Iterator[Any]:
        self._epochs.close()
        self._epochs.forget_state()
        return _Epoch(iter(self.loader), self._run_ahead)

    def _run_ahead(self, batches: Iterator[Any]) -> tuple[Iterator[Any], float]:
        count = self._sure_batches()
        with contextlib.suppress(TypeError, NotImplementedError):
            count = min(count, len(self.loader))
        # Not `islice`, which calls the iterator's own `__iter__`, and that may rewind it.
        turns = itertools.repeat(batches) if count == math.inf else itertools.repeat(batches, int(count))
        self._share.batches = map(next, turns)
        try:
            return self._epochs.iterate(), count
        finally:
            self._share.batches = iter(())  # so that the loader's workers end with the epoch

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


def loader_ahead(loader: Any, run_ahead: Callable[[Any], RunAhead], sure_batches: Callable[[], float]) -> LoaderAhead:
    return (_StatefulLoaderAhead if is_stateful(loader) else LoaderAhead)(loader, run_ahead, sure_batches)
