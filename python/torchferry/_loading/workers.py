"""Gives the workers of a source's DataLoader the hand-off, and warns where they cannot have it."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from torchferry import _C
from torchferry._adapters import lightning, tqdm
from torchferry._adapters.torch.data import START_WORKERS, is_loader_iterator
from torchferry._loading import handoff
from torchferry._loading.collate import collate
from torchferry._support.patches import Patches

# Their loaders and wrappers yield a worker's batch without writing to it.
_TRUSTED_PACKAGES = ("torch", "torchdata", "tqdm", "lightning", "lightning_fabric", "pytorch_lightning")


def _layers(source: Any) -> list[Any]:
    """`source`, and what it iterates over if it is a progress bar or Fabric's wrapper, and so on."""
    for unwrap in (tqdm.iterable_in, lightning.loader_in):
        if (inner := unwrap(source)) is not None:
            return [source, *_layers(inner)]
    return [source]


def unwrapped(source: object) -> Any:
    return _layers(source)[-1]


def worker_loader(source: object) -> DataLoader[Any] | None:
    """The DataLoader that `source` is or wraps, if that has workers."""
    loader = unwrapped(source)
    has_workers = isinstance(loader, DataLoader) and vars(loader).get("num_workers") and "collate_fn" in vars(loader)
    return loader if has_workers else None


def is_trusted(method: object) -> bool:
    """It goes by where the code was written, since `functools.wraps` copies `__module__`."""
    return str(getattr(method, "__globals__", {}).get("__name__")).partition(".")[0] in _TRUSTED_PACKAGES


def has_private_batches(source: object) -> bool:
    """Whether the batches of `source` come from workers, and pass through no code of the user's on their way out."""
    methods = (getattr(layer, name, None) for layer in _layers(source) for name in ("__iter__", START_WORKERS))
    return worker_loader(source) is not None and all(method is None or is_trusted(method) for method in methods)


class _Starter:
    """In a `with` block, has a loader's workers start with the hand-off. The loader reads its `collate_fn` only then,
    so no other code, not even a subclass's `__iter__`, sees another function than the user's."""

    def __init__(self, loader: DataLoader[Any] | None) -> None:
        self._loader = loader
        self._patches = Patches()
        self.is_pending = loader is not None and START_WORKERS not in vars(loader)

    def __enter__(self) -> None:
        if self.is_pending:
            self._patches.set(self._loader, START_WORKERS, self._start)

    def __exit__(self, *error: object) -> None:
        self._patches.undo()

    def _start(self) -> Any:
        self._patches.undo()  # the loader may be pickled for its workers
        self.is_pending = False
        try:
            with Patches() as patches:
                patches.set(self._loader, "collate_fn", collate(vars(self._loader)["collate_fn"]))
                return getattr(self._loader, START_WORKERS)()
        finally:
            self._patches.set(self._loader, START_WORKERS, self._start)  # a stateful loader may start twice


class HandOff:
    """Starts the epochs of one source."""

    def __init__(self, totals: _C.PrefetchTotals) -> None:
        self.totals = totals
        self.is_checked = False

    @staticmethod
    def state_of(source: Any) -> Any:
        """`source.state_dict()`, for which a stateful loader starts the workers of its next epoch."""
        with _Starter(worker_loader(source)):
            return source.state_dict()

    def iterate(self, source: Iterable[Any]) -> Iterator[Any]:
        """`iter(source)`, with the hand-off if that starts a DataLoader's workers."""
        starter, received = _Starter(worker_loader(source)), handoff.batches_received
        with starter:
            batches = iter(source)
        starter.is_pending &= not is_loader_iterator(batches)  # a generator starts the workers when it is advanced
        return batches if self.is_checked and not starter.is_pending else _Watched(self, batches, starter, received)


class _Watched(Iterator[Any]):
    """An epoch that watches for the first batch that a loader's workers deliver, to see which way it came."""

    def __init__(self, hand_off: HandOff, batches: Iterator[Any], starter: _Starter, received: int) -> None:
        self._hand_off = hand_off
        self._batches = batches
        self._starter = starter
        self._received = received

    def __next__(self) -> Any:
        if not self._starter.is_pending:
            return self._next()
        with self._starter:
            return self._next()

    def _next(self) -> Any:
        if self._hand_off.is_checked:
            return next(self._batches)
        batch, self._hand_off.is_checked = _C.next_watching_loaders(self._batches)
        if self._hand_off.is_checked and handoff.may_have_received_since(self._received):
            self._hand_off.totals.note_hand_off()
        elif self._hand_off.is_checked:
            warnings.warn(
                "These batches come from a DataLoader's workers without torchferry's hand-off, so they travel torch's "
                "slower way and are not copied ahead. Give the loader collate_fn=torchferry.collate(your_function). "
                "If it is behind enumerate, islice or a generator, you can put that around the prefetcher instead.",
                stacklevel=5,
            )
        return batch
