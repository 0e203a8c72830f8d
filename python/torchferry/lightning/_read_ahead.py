"""Prefetches between a loop's fetcher and its CombinedLoader. The user and Lightning still see that loader."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry._prefetch import Prefetcher
from torchferry._source import is_stateful


class _RestOfEpoch(Iterator[Any]):
    """The next `left` batches of a loader whose epoch has begun. `iter(loader)` would begin it again."""

    def __init__(self, loader: Any, left: float) -> None:
        self._loader = loader
        self.left = left
        self.has_ended = False  # a loader that has ended may start again if it is asked again

    def __next__(self) -> Any:
        if self.left == 0 or self.has_ended:
            raise StopIteration
        try:
            batch = next(self._loader)
        except StopIteration:
            self.has_ended = True
            raise
        self.left -= 1
        return batch


class _RestOfStatefulEpoch(_RestOfEpoch):
    def state_dict(self) -> Any:
        return type(self._loader)._state_dicts(self._loader)

    def load_state_dict(self, states: Any) -> None:  # a prefetcher follows the state only of a source that has both
        self._loader._load_state_dicts(states)


class ReadAhead(Iterator[Any]):
    """Reads no more batches than the loop is likely to take, since a stream that goes on later would lose the rest.

    A checkpoint asks the training loop's loader for `_state_dicts`. From the first batch of an epoch to the start of
    the next, the prefetcher answers instead, because the loader may be ahead of the loop.
    """

    def __init__(self, loop: Any, start: Callable[[Iterable[Any]], Prefetcher[Any]]) -> None:
        self._trainer = loop.trainer
        self._trains = loop is loop.trainer.fit_loop
        self._fetcher = loop._data_fetcher
        self._loader = self._fetcher.combined_loader
        self._start = start
        self._epoch: tuple[_RestOfEpoch, Prefetcher[Any]] | None = None
        self._batches: Iterator[Any] | None = None  # None while the prefetcher is paused
        self._state_of_loader: Callable[[], Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the whole trainer if its dataset or `collate_fn` leads there."""
        return vars(self) | dict.fromkeys(("_epoch", "_batches", "_state_of_loader"))

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "ReadAhead":
        self.stop()
        vars(self._loader).pop("_state_dicts", None)
        iter(self._loader)
        return self

    def __next__(self) -> Any:
        # Begins here and not in `iter`, after which Lightning still sets the sampler's epoch and a resumed batch count.
        rest, prefetcher = self._epoch = self._epoch or self._begin()
        while True:
            self._batches = self._batches or iter(prefetcher)
            try:
                return next(self._batches)
            except StopIteration:
                if rest.has_ended:
                    raise
                rest.left, self._batches = self._likely_batches(), None

    def _begin(self) -> tuple[_RestOfEpoch, Prefetcher[Any]]:
        saves_state = self._trains and any(map(is_stateful, self._loader.flattened))
        rest = (_RestOfStatefulEpoch if saves_state else _RestOfEpoch)(self._loader, self._likely_batches())
        prefetcher = self._start(rest)
        if saves_state:
            self._state_of_loader = prefetcher.state_dict
            self._loader._state_dicts = self._state_dicts
        return rest, prefetcher

    def _state_dicts(self) -> Any:
        assert self._state_of_loader is not None
        return self._state_of_loader()

    def _likely_batches(self) -> float:
        """How many batches the loop's limits leave, counting the one that it is asking for."""
        trainer, fetcher = self._trainer, self._fetcher
        count = math.inf if fetcher.length is None else fetcher.length - fetcher.fetched
        if self._trains and trainer.max_steps >= 0:
            steps = math.ceil((trainer.max_steps - trainer.global_step) / max(len(trainer.optimizers), 1))
            count = min(count, steps * trainer.accumulate_grad_batches)
        return max(count, 1)

    def pause(self) -> None:
        """Waits until the loader is no longer in use, and keeps the batches that were read ahead."""
        if self._epoch is not None:
            self._epoch[1].close()
            self._batches = None

    def stop(self, patience: float = math.inf) -> None:
        """Drops the batches that were read ahead, and waits for up to `patience` seconds for the loader."""
        if self._epoch is not None:
            self._epoch[1]._discard(patience)
            self._epoch = self._batches = None

    def reset(self) -> None:
        self.stop()
        self._loader.reset()


def read_ahead_of(loop: Any) -> ReadAhead | None:
    iterator = getattr(getattr(loop, "_data_fetcher", None), "iterator", None)
    return iterator if isinstance(iterator, ReadAhead) else None


def leave_loader_as_it_was(fit_loop: Any) -> None:
    """The loader may be the user's, and serve another run. So a copy of it answers this trainer's later checkpoints."""
    if "_state_dicts" in getattr(loader := fit_loop._combined_loader, "__dict__", {}):
        fit_loop._combined_loader = copy.copy(loader)
        del loader._state_dicts
