"""Gives accelerate's prepared loaders the hand-off and early copies. They load each batch when they always did."""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torchferry import _C
from torchferry._loading.collate import collate
from torchferry._loading.workers import HandOff, has_private_batches, worker_loader
from torchferry._support.exit import register_exit_handler
from torchferry.compat._accelerate import Uploads
from torchferry.compat._policy import engine_device

MODULE = "accelerate.data_loader"

Method = Callable[..., Any]

_depth = 0
_originals: dict[tuple[type, str], Method] = {}


def _uploads(prepared: Any, device: Any, exposed: bool) -> Uploads | None:
    if (target := engine_device(device)) is None:
        return None
    register_exit_handler("prefetch")
    return Uploads(target, _depth, prepared._non_blocking, exposed)


class _BaseLoader:
    """Takes the place of the DataLoader inside a prepared loader, until accelerate has started an epoch of it."""

    def __init__(self, prepared: Any, holds_batches: bool) -> None:
        self._prepared = prepared
        self._loader = prepared.base_dataloader
        self._holds_batches = holds_batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self._prepared.base_dataloader = self._loader
        exposed, has_workers = not has_private_batches(loader), worker_loader(loader) is not None
        uploads = _uploads(self._prepared, self._prepared.device, exposed) if self._holds_batches else None
        if uploads is None:
            return HandOff().iterate(loader)
        if has_workers:
            _C.listen_for_announcements()
        return map(functools.partial(uploads.hold, offer=not has_workers), HandOff().iterate(loader))


def _iterating(iterate: Method, holds_batches: bool = False) -> Method:
    def __iter__(self: Any) -> Iterator[Any]:
        loader = self.base_dataloader
        self.base_dataloader = stand_in = _BaseLoader(self, holds_batches)
        try:
            yield from iterate(self)
        finally:
            if self.base_dataloader is stand_in:  # after an error before the epoch began
                self.base_dataloader = loader

    return __iter__


def _offering_joined_batches(fetch_batches: Method) -> Method:
    """A dispatcher joins the batches of all ranks on the host, a step before it sends the result."""

    def _fetch_batches(self: Any, iterator: Any) -> Any:
        batch, info = fetch_batches(self, iterator)
        uploads = None if batch is None else _uploads(self, self.state.device, exposed=True)
        return batch if uploads is None else uploads.hold(batch, offer=True), info

    return _fetch_batches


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
    ("DataLoaderShard", "__iter__"): functools.partial(_iterating, holds_batches=True),
    ("DataLoaderDispatcher", "__iter__"): _iterating,
    ("DataLoaderDispatcher", "_fetch_batches"): _offering_joined_batches,
    ("SkipDataLoader", "__iter__"): _iterating,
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
