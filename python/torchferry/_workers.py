"""Gives the workers of a source's DataLoader the hand-off, and warns where they cannot have it."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from torchferry import _C, _handoff
from torchferry._collate import collate
from torchferry._private_torch import LOADER_METHODS, is_loader_iterator

# Their loaders and wrappers yield a worker's batch without writing to it.
_TRUSTED_PACKAGES = ("torch", "torchdata", "tqdm", "lightning", "lightning_fabric")


def _layers(source: Any) -> list[Any]:
    """`source`, and what it iterates over if it is a progress bar or Fabric's wrapper, and so on."""
    for base in type(source).__mro__:
        if (base.__module__, base.__name__) == ("tqdm.std", "tqdm"):
            return [source, *_layers(source.iterable)]
        if base.__name__ == "_FabricDataLoader":
            return [source, *_layers(source._dataloader)]
    return [source]


def unwrapped(source: object) -> Any:
    return _layers(source)[-1]


def worker_loader(source: object) -> DataLoader[Any] | None:
    """The DataLoader that `source` is or wraps, if that has workers."""
    loader = unwrapped(source)
    has_workers = isinstance(loader, DataLoader) and vars(loader).get("num_workers") and "collate_fn" in vars(loader)
    return loader if has_workers else None


def has_private_batches(source: object) -> bool:
    """Whether the batches of `source` come from workers, and pass through no code of the user's on their way out."""
    methods = (getattr(layer, name, None) for layer in _layers(source) for name in LOADER_METHODS)
    return worker_loader(source) is not None and all(
        method is None or str(getattr(method, "__module__", "")).partition(".")[0] in _TRUSTED_PACKAGES
        for method in methods
    )


@contextlib.contextmanager
def _collating_through_ferry(loader: DataLoader[Any] | None) -> Iterator[None]:
    """A loader reads its `collate_fn` only when it starts workers, so the user's own can be put back after that."""
    if loader is None:
        yield
        return
    attributes = vars(loader)
    own = attributes["collate_fn"]
    ours = attributes["collate_fn"] = collate(own)
    try:
        yield
    finally:
        if attributes["collate_fn"] is ours:
            attributes["collate_fn"] = own


class HandOff:
    """Starts the epochs of one source."""

    def __init__(self) -> None:
        self.is_checked = False

    @staticmethod
    def state_of(source: Any) -> Any:
        """`source.state_dict()`, for which a stateful loader starts the workers of its next epoch."""
        with _collating_through_ferry(worker_loader(source)):
            return source.state_dict()

    def iterate(self, source: Iterable[Any]) -> Iterator[Any]:
        """`iter(source)`, with the hand-off if that starts a DataLoader's workers."""
        loader, received = worker_loader(source), _handoff.batches_received
        with _collating_through_ferry(loader):
            batches = iter(source)
        # A subclass whose `__iter__` is a generator starts its workers with the first batch.
        unstarted = None if is_loader_iterator(batches) else loader
        return batches if self.is_checked and unstarted is None else _Watched(self, batches, unstarted, received)


class _Watched(Iterator[Any]):
    """An epoch that watches for the first batch that a loader's workers deliver, to see which way it came."""

    def __init__(self, hand_off: HandOff, batches: Iterator[Any], unstarted: DataLoader[Any] | None, received: int):
        self._hand_off = hand_off
        self._batches = batches
        self._unstarted = unstarted
        self._received = received

    def __next__(self) -> Any:
        if self._unstarted is not None:
            loader, self._unstarted = self._unstarted, None
            with _collating_through_ferry(loader):
                return next(self)
        if self._hand_off.is_checked:
            return next(self._batches)
        batch, self._hand_off.is_checked = _C.next_watching_loaders(self._batches)
        if self._hand_off.is_checked and not _handoff.may_have_received_since(self._received):
            warnings.warn(
                "These batches come from a DataLoader's workers without torchferry's hand-off, so they travel torch's "
                "slower way and are not copied ahead. Pass the DataLoader itself, with enumerate or islice around the "
                "prefetcher. If its workers run already, or other code iterates it, give it "
                "collate_fn=torchferry.collate(your_function).",
                stacklevel=3,
            )
        return batch
