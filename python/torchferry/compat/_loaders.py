"""Replaces methods of accelerate's prepared loaders, so that each epoch is fed by a `Feed`."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torchferry import _C
from torchferry._collate import collate
from torchferry.compat._feed import Feed
from torchferry.compat._policy import engine_device

MODULE = "accelerate.data_loader"

Method = Callable[..., Any]

_depth = 0
_originals: dict[tuple[type, str], Method] = {}


class _Readers:
    """What may be reading one DataLoader. With persistent workers or a state, it has one iterator for all of them."""

    def __init__(self) -> None:
        self.feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        self.closed: list[_C.Epoch] = []

    def wait_until_idle(self) -> None:
        for feed in list(self.feeds):
            feed.pause()
        for epoch in self.closed:
            epoch.join(math.inf)
        self.closed.clear()


_readers: weakref.WeakKeyDictionary[Any, _Readers] = weakref.WeakKeyDictionary()


def _fed(iterate: Method, device_of: Callable[[Any], Any], deferred: bool) -> Method:
    def __iter__(self: Any) -> Iterator[Any]:
        loader = self.base_dataloader
        readers = _readers.setdefault(loader, _Readers())
        readers.wait_until_idle()
        feed, batches = Feed(loader, engine_device(device_of(self)), _depth, deferred), iterate(self)
        readers.feeds.add(feed)
        try:
            while True:
                # Only accelerate's own `__iter__` finds the feed in the loader's place.
                self.base_dataloader = feed
                batch = [next(batches, feed)]  # in a list, so that this frame can let go of it when it yields
                self.base_dataloader = loader
                if batch[0] is feed:
                    return
                yield batch.pop()
        finally:
            if self.base_dataloader is feed:
                self.base_dataloader = loader
            if (epoch := feed.close()) is not None:
                readers.closed.append(epoch)

    return __iter__


def _loading_when_idle(load_state_dict: Method) -> Method:
    def load(self: Any, state_dict: Any) -> Any:
        _readers.get(self.base_dataloader, _Readers()).wait_until_idle()
        return load_state_dict(self, state_dict)

    return load


def _starting_with_hand_off(init: Method) -> Method:
    """The constructor asks a stateful loader for its state, which starts the workers of its first epoch."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        own = kwargs.get("collate_fn")
        if own is None or not kwargs.get("use_stateful_dataloader") or not kwargs.get("num_workers"):
            init(self, *args, **kwargs)
        else:
            init(self, *args, **kwargs | {"collate_fn": collate(own)})
            self.base_dataloader.collate_fn = own

    return __init__


_WRAPPERS: dict[tuple[str, str], Callable[[Method], Method]] = {
    ("DataLoaderAdapter", "__init__"): _starting_with_hand_off,
    ("DataLoaderAdapter", "load_state_dict"): _loading_when_idle,
    ("DataLoaderShard", "__iter__"): lambda own: _fed(own, lambda loader: loader.device, deferred=True),
    # A dispatcher joins the batches of all ranks before it sends them.
    ("DataLoaderDispatcher", "__iter__"): lambda own: _fed(own, lambda loader: loader.state.device, deferred=False),
    ("SkipDataLoader", "__iter__"): lambda own: _fed(own, lambda loader: None, deferred=False),
}


def missing_method(module: ModuleType) -> str | None:
    """The name of a method that must be replaced, but that this release of accelerate lacks."""
    lacking = (f"{owner}.{name}" for owner, name in _WRAPPERS if name not in vars(getattr(module, owner, ModuleType)))
    return next(lacking, None)


def patch(module: ModuleType, depth: int) -> None:
    global _depth
    _depth = depth
    for (owner, name), wrap in _WRAPPERS.items():
        cls = getattr(module, owner)
        original = _originals.setdefault((cls, name), vars(cls)[name])
        setattr(cls, name, functools.wraps(original)(wrap(original)))


def unpatch() -> None:
    """Epochs that have started go on as they are."""
    for (cls, name), original in _originals.items():
        setattr(cls, name, original)
    _originals.clear()
