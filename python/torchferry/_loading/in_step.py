"""A prefetcher's default: the source advances when the loop does, and only bytes move early."""

import time
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchferry import _C
from torchferry._loading.workers import HandOff, has_private_batches


class TimedSource(Iterator[Any]):
    def __init__(self, batches: Iterator[Any], totals: _C.PrefetchTotals) -> None:
        self._batches = batches
        self._totals = totals

    def __next__(self) -> Any:
        start = time.perf_counter()
        try:
            return next(self._batches)
        finally:
            self._totals.add_source_wait(time.perf_counter() - start)


class _Epoch(Iterator[Any]):
    def __init__(self, batches: Iterator[Any], mover: _C.Mover, totals: _C.PrefetchTotals, exposed: bool) -> None:
        self._batches: Iterator[Any] = TimedSource(batches, totals)
        self._mover = mover
        self._exposed = exposed

    def __next__(self) -> Any:
        batch = next(self._batches)
        try:
            return self._mover.move(batch, self._exposed)
        except StopIteration as error:
            raise RuntimeError("Moving a batch raised StopIteration.") from error

    def close(self) -> None:
        """Let go of the source, and drop the copies that were made early."""
        self._batches = iter(())
        self._mover.clear()

    __del__ = close


class _LoaderEpoch(_Epoch):
    """It has a length, as the iterator of a DataLoader over a map-style dataset has."""

    def __init__(self, loader: Sized, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._loader = ()
        super().close()


class _ListEpoch(_Epoch):
    """The coming batches of a list can be seen without running any code, so their copies start early."""

    def __init__(self, source: Sequence[Any], mover: _C.Mover, totals: _C.PrefetchTotals, depth: int) -> None:
        super().__init__(iter(source), mover, totals, exposed=True)
        self._source = source
        self._depth = depth
        self._taken = self._offered = 0

    def __next__(self) -> Any:
        self._taken += 1
        batch = super().__next__()
        first = max(self._offered, self._taken)
        self._offered = min(self._taken + self._depth, len(self._source))
        for coming in self._source[first : self._offered]:
            self._mover.offer(coming)
        return batch

    def close(self) -> None:
        self._source = ()
        super().close()


class InStep:
    """Starts the epochs of a prefetcher. As with the source itself, several may be open at once."""

    def __init__(self, source: Iterable[Any], request: _C.Request, depth: int, totals: _C.PrefetchTotals) -> None:
        self._source: Any = source
        self._request = request
        self._depth = depth
        self._totals = totals
        self._hand_off = HandOff(totals)
        self._epochs: weakref.WeakSet[_Epoch] = weakref.WeakSet()

    def iterate(self) -> Iterator[Any]:
        source, mover = self._source, _C.Mover(self._request, self._depth, self._totals)
        if type(source) in (list, tuple):
            epoch: _Epoch = _ListEpoch(source, mover, self._totals, self._depth)
        else:
            _C.listen_for_announcements()
            arguments = self._hand_off.iterate(source), mover, self._totals, not has_private_batches(source)
            is_sized = isinstance(source, DataLoader) and not isinstance(vars(source).get("dataset"), IterableDataset)
            epoch = _LoaderEpoch(source, *arguments) if is_sized else _Epoch(*arguments)
        self._epochs.add(epoch)
        return epoch

    def close(self) -> None:
        for epoch in list(self._epochs):
            epoch.close()

    def state_dict(self) -> Any:
        return self._hand_off.state_of(self._source)

    def load_state_dict(self, state: Any) -> None:
        self._source.load_state_dict(state)
