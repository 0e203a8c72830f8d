"""accelerate: its mover, its hooks, and the loaders that it prepares."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import nn

from torchferry._support.import_hook import ImportHook
from torchferry._support.library import Library, derives_from
from torchferry._support.patches import Function, Patches, namespaces

_PREFETCH, _GUARD, _SIMULATOR = "prefetching", "refusing to prepare a prefetcher", "choosing the simulator"
ACCELERATE = Library(
    "accelerate",
    {
        _PREFETCH: [
            "accelerate.data_loader:DataLoaderAdapter.__init__",
            "accelerate.data_loader:DataLoaderDispatcher._fetch_batches",
            "accelerate.data_loader:DataLoaderShard.__iter__",
            "accelerate.data_loader:SkipDataLoader.__iter__",
        ],
        _GUARD: [
            "accelerate.accelerator:Accelerator._prepare_one",
            "accelerate.accelerator:prepare_data_loader",
            "accelerate.data_loader:DataLoaderStateMixin",
        ],
        _SIMULATOR: ["accelerate.state:PartialState.default_device"],
    },
    oldest={_PREFETCH: "0.34"},
)

MOVERS, SEND_TO_DEVICE = "accelerate.utils.operations", "send_to_device"
COMPARED_RELEASES = tuple(f"1.{minor}" for minor in range(1, 17))  # with the drop-in
LOADERS = "accelerate.data_loader"
DEVICE_MAP = "hf_device_map"  # the attribute in which a dispatched model shows its map


def has_hooks(module: nn.Module) -> bool:
    return getattr(module, "_hf_hook", None) is not None


def is_prepared(loader: object) -> bool:
    return derives_from(type(loader), ACCELERATE.package, "DataLoaderStateMixin")


@functools.cache
def check_before_preparing(check: Callable[[object], None]) -> None:
    """From now on, `check` gets each object that accelerate is about to prepare."""

    def checked(prepare: Function, /, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            check(argument)
        return prepare(*args, **kwargs)

    def patch(module: ModuleType) -> None:
        if not ACCELERATE.offers(_GUARD, "If you pass it one, every rank gets all the data."):
            return
        Patches().wrap(module.Accelerator, "_prepare_one", checked)
        original = module.prepare_data_loader
        for namespace in namespaces():  # the function has been imported by its name
            if namespace.get("prepare_data_loader") is original:
                Patches().wrap(namespace, "prepare_data_loader", checked)

    ImportHook(["accelerate.accelerator"], patch).attach_and_catch_up()


def make_default_device(device_type: str) -> None:
    """Before 1.16, accelerate does not ask torch for its accelerator, and takes the CPU if it knows of no other."""

    def patch(module: ModuleType) -> None:
        # The package's own `__version__` is set before it imports this module.
        if ACCELERATE.is_older_than("1.16") and ACCELERATE.offers(_SIMULATOR, "It runs on the CPU."):
            Patches().set(module.PartialState, "default_device", property(lambda _: torch.device(device_type)))

    ImportHook(["accelerate.state"], patch).attach_and_catch_up()


class LoaderFeed(Protocol):
    """What `patch_loaders` hands a prepared loader's work to. A `device` is None if the batches are not sent as they
    come. accelerate sends what is returned for a batch through `send_to_device`, a step later."""

    def iterate(self, loader: Iterable[Any], device: Any, non_blocking: bool) -> Iterator[Any]: ...
    def hold(self, batch: Any, device: Any, non_blocking: bool) -> Any: ...
    def collate(self, collate_fn: Function) -> Function: ...


class _BaseLoader:
    """Takes the place of the DataLoader inside a prepared loader, until accelerate has started an epoch of it."""

    def __init__(self, prepared: Any, iterate: Callable[[Any], Iterator[Any]]) -> None:
        self._prepared = prepared
        self._loader = prepared.base_dataloader
        self._iterate = iterate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._prepared.base_dataloader = self._loader
        return self._iterate(self._loader)


def can_patch_loaders() -> bool:
    return ACCELERATE.offers(_PREFETCH, "Its loaders stay as they are.")


def patch_loaders(patches: Patches, module: ModuleType, feed: LoaderFeed) -> None:
    """`module` is `LOADERS`. Epochs that have started go on as they are after the patches are undone."""

    def iterate(original: Function, prepared: Any) -> Iterator[Any]:
        device, non_blocking = None, False
        if isinstance(prepared, module.DataLoaderShard):
            ACCELERATE.require_attributes(_PREFETCH, prepared, "base_dataloader", "device", "_non_blocking")
            device, non_blocking = prepared.device, prepared._non_blocking
        with Patches() as swap:
            base = _BaseLoader(prepared, functools.partial(feed.iterate, device=device, non_blocking=non_blocking))
            swap.set(prepared, "base_dataloader", base)
            yield from original(prepared)

    def fetch_batches(original: Function, prepared: Any, iterator: Any) -> Any:
        """A dispatcher joins the batches of all ranks on the host, a step before it sends the result."""
        batch, info = original(prepared, iterator)
        return batch if batch is None else feed.hold(batch, prepared.state.device, prepared._non_blocking), info

    def construct(original: Function, prepared: Any, *args: Any, **kwargs: Any) -> None:
        """The constructor asks a stateful loader for its state, which starts the workers of its first epoch."""
        own = kwargs.get("collate_fn")
        if own is None or not kwargs.get("use_stateful_dataloader") or not kwargs.get("num_workers"):
            original(prepared, *args, **kwargs)
        else:
            original(prepared, *args, **kwargs | {"collate_fn": feed.collate(own)})
            prepared.base_dataloader.collate_fn = own

    for cls in (module.DataLoaderShard, module.DataLoaderDispatcher, module.SkipDataLoader):
        patches.wrap(cls, "__iter__", iterate)
    patches.wrap(module.DataLoaderDispatcher, "_fetch_batches", fetch_batches)
    patches.wrap(module.DataLoaderAdapter, "__init__", construct)
