"""Puts the drop-ins in the libraries' modules, and takes them out again."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torchferry import _C
from torchferry._adapters import accelerate, lightning
from torchferry._adapters.torch import distributed
from torchferry._loading.prefetch import PrefetchStats
from torchferry._support.arguments import at_least
from torchferry._support.import_hook import ImportHook
from torchferry._support.patches import Patches, namespaces
from torchferry.compat._accelerate import send_to_device
from torchferry.compat._ddp import recursive_to, to_kwargs
from torchferry.compat._lightning import move_data_to_device
from torchferry.compat._originals import replaced
from torchferry.compat._prepared import Feed


@dataclass(frozen=True)
class _Target:
    module: str
    name: str
    drop_in: Callable[..., Any]
    versions: tuple[str, ...]  # the releases with which the drop-in has been compared

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


_TARGETS = (
    _Target(accelerate.MOVERS, accelerate.SEND_TO_DEVICE, send_to_device, accelerate.COMPARED_RELEASES),
    *(
        _Target(module, lightning.MOVE_DATA_TO_DEVICE, move_data_to_device, lightning.COMPARED_RELEASES)
        for module in lightning.MOVERS
    ),
    _Target(distributed.MOVERS, distributed.RECURSIVE_TO, recursive_to, distributed.COMPARED_RELEASES),
    _Target(distributed.MOVERS, distributed.TO_KWARGS, to_kwargs, distributed.COMPARED_RELEASES),
)

_MODULES = frozenset({accelerate.LOADERS, *(target.module for target in _TARGETS)})

_lock = threading.RLock()
_prefetch: int | None = None  # the argument of the `install` that is in force
_patches = Patches()
_totals = _C.PrefetchTotals()


def _holders(name: str, function: object) -> list[dict[str, Any]]:
    return [namespace for namespace in namespaces() if namespace.get(name) is function]


def _parameters(function: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def _examine(target: _Target) -> tuple[Callable[..., Any] | None, str | None]:
    """Returns the function to replace and a warning for the user. Either may be None."""
    left_alone = f"torchferry leaves {target.module}.{target.name} as it is"
    try:
        module = sys.modules[target.module]
        function = replaced.get((target.module, target.name)) or getattr(module, target.name)
        found = _parameters(function)
    except Exception as error:
        return None, f"{left_alone}, because loading it raised {error!r}."
    version = str(getattr(sys.modules[target.package], "__version__", "unknown"))
    if found != (expected := _parameters(target.drop_in)):
        return None, f"{left_alone}: in version {version} its signature is {found}, not {expected}."
    if ".".join(version.split(".")[:2]) in target.versions:
        return function, None
    return function, (
        f"torchferry does not know {target.package} version {version}; it knows {', '.join(target.versions)}. "
        f"The signature of {target.name} matches, so it is replaced, but its behaviour may differ."
    )


def _switch(modules: Collection[str], prefetch: int) -> None:
    """Replaces what these modules define. They have been imported."""
    examined = [(target, *_examine(target)) for target in _TARGETS if target.module in modules]
    # The warnings come first, so that nothing has changed if they are errors.
    for remark in (remark for _, _, remark in examined if remark is not None):
        warnings.warn(remark, stacklevel=3)
    feeds_loaders = prefetch and accelerate.LOADERS in modules and accelerate.can_patch_loaders()
    for target, function, _ in examined:
        if function is None:
            continue
        for namespace in _holders(target.name, function):
            _patches.set(namespace, target.name, target.drop_in)
        replaced[target.module, target.name] = function
    if feeds_loaders:
        accelerate.patch_loaders(_patches, sys.modules[accelerate.LOADERS], Feed(prefetch, _totals))


def _switch_on_import(module: ModuleType) -> None:
    with _lock:
        if _prefetch is not None:
            _switch([module.__name__], _prefetch)


_hook = ImportHook(_MODULES, _switch_on_import)


def install(*, prefetch: int = 0) -> None:
    """Switch accelerate, Lightning and torch.distributed over to the drop-ins, now or when they are imported.

    That includes every module that has imported one of the functions by its name, or does so later. An unknown version
    gives a warning. So does a function with an unknown signature, which is not replaced. Calling it again is harmless.

    Args:
        prefetch: How many batches are copied ahead for every loader that accelerate prepares, which includes those of
            transformers' `Trainer`. Their workers also get the hand-off of `collate`. With 0 they stay as they are,
            or as an earlier call has set them.

    Raises:
        TypeError, ValueError: `prefetch` is not an integer, or is negative.

    Examples:
        >>> import torch, torchferry as ferry
        >>> ferry.compat.install(prefetch=2)
        >>> torch.distributed.utils._to_kwargs is ferry.compat.to_kwargs
        True
        >>> ferry.compat.uninstall()
    """
    global _prefetch
    with _lock:
        depth = at_least(0, "prefetch", prefetch) or _prefetch or 0
        for target in _TARGETS if _prefetch is None else ():
            for namespace in _holders(target.name, target.drop_in):  # it chose the drop-in, and keeps it afterwards
                _patches.set(namespace, target.name, target.drop_in)
        _switch([module for module in _MODULES if sys.modules.get(module) is not None], depth)
        _prefetch = depth
        _hook.attach()


def stats() -> PrefetchStats:
    """Return the totals of all loaders that accelerate has prepared and `install(prefetch=...)` has moved.

    Examples:
        >>> import torchferry as ferry
        >>> ferry.compat.stats().copy_wait >= 0
        True
    """
    return PrefetchStats(*_totals.read())


def _original_for(module: str, target: _Target) -> object:
    """Lightning's two packages each have a function of the same name, and a module gets that of its own package."""
    package = lightning.fabric_package_for(module.partition(".")[0])
    candidates = {
        definer.partition(".")[0]: function for (definer, name), function in replaced.items() if name == target.name
    }
    return candidates.get(package, candidates[target.package])


def uninstall() -> None:
    """Undo `install`. Without an `install` it does nothing.

    Modules that were imported since get the originals too, even one that took a drop-in from `torchferry.compat` by
    name. To keep the drop-in there, call it as `ferry.compat.send_to_device`.

    Examples:
        >>> import torchferry as ferry
        >>> ferry.compat.uninstall()
    """
    global _prefetch
    with _lock:
        _prefetch = None
        _hook.detach()
        for target in (target for target in _TARGETS if (target.module, target.name) in replaced):
            for namespace in _holders(target.name, target.drop_in):
                if not _patches.has(namespace, target.name):  # it has been imported since
                    namespace[target.name] = _original_for(str(namespace.get("__name__")), target)
        _patches.undo()
        replaced.clear()
