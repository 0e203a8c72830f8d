"""Puts the drop-ins in the libraries' modules, and takes them out again."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torchferry._support.arguments import at_least
from torchferry._support.import_hook import ImportHook
from torchferry.compat import _accelerate, _ddp, _lightning, _loaders
from torchferry.compat._originals import replaced


@dataclass(frozen=True)
class _Target:
    module: str
    name: str
    drop_in: Callable[..., Any]
    versions: tuple[str, ...]  # the releases with which the drop-in has been compared

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


_TORCH = ("2.10", "2.11", "2.12", "2.13", "2.14")
_TARGETS = (
    _Target(_accelerate.MODULE, "send_to_device", _accelerate.send_to_device, ("1.16",)),
    *(
        _Target(module, "move_data_to_device", _lightning.move_data_to_device, ("2.6",))
        for module in _lightning.MODULES
    ),
    _Target(_ddp.MODULE, "_recursive_to", _ddp.recursive_to, _TORCH),
    _Target(_ddp.MODULE, "_to_kwargs", _ddp.to_kwargs, _TORCH),
)

_MODULES = frozenset({_loaders.MODULE, *(target.module for target in _TARGETS)})

_lock = threading.RLock()
_prefetch: int | None = None  # the argument of the `install` that is in force
# By module and name, what each place held before `install`: an original, or a drop-in that the module chose itself.
_before: dict[tuple[str, str], object] = {}


def _namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    """The globals of every other package's modules, read without triggering a lazy module's imports."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "torchferry":
            yield name, object.__getattribute__(module, "__dict__")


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
    remarks = [remark for _, _, remark in examined if remark is not None]
    loaders = sys.modules[_loaders.MODULE] if prefetch and _loaders.MODULE in modules else None
    if loaders is not None and (missing := _loaders.missing_method(loaders)):
        remarks.append(f"torchferry cannot prefetch for this version of accelerate, which has no {missing}.")
        loaders = None
    for remark in remarks:  # first, so that nothing has changed if warnings are errors
        warnings.warn(remark, stacklevel=3)
    found = [(target, function) for target, function, _ in examined if function is not None]
    for module, namespace in _namespaces():
        for target, function in found:
            if namespace.get(target.name) is function:
                _before.setdefault((module, target.name), function)
                namespace[target.name] = target.drop_in
    replaced.update({(target.module, target.name): function for target, function in found})
    if loaders is not None:
        _loaders.patch(loaders, prefetch)


def _switch_on_import(module: str) -> None:
    with _lock:
        if _prefetch is not None:
            _switch([module], _prefetch)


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

    >>> import torch, torchferry as ferry
    >>> ferry.compat.install(prefetch=2)
    >>> torch.distributed.utils._to_kwargs is ferry.compat.to_kwargs
    True
    >>> ferry.compat.uninstall()
    """
    global _prefetch
    with _lock:
        depth = at_least(0, "prefetch", prefetch) or _prefetch or 0
        chosen = {
            (module, target.name): target.drop_in
            for module, namespace in (_namespaces() if _prefetch is None else ())
            for target in _TARGETS
            if namespace.get(target.name) is target.drop_in
        }
        _switch([module for module in _MODULES if sys.modules.get(module) is not None], depth)
        _before.update(chosen)
        _prefetch = depth
        _hook.attach()


def _original_for(module: str, target: _Target) -> object:
    """Lightning's two packages each have a function of the same name, and a module gets that of its own package."""
    package = module.partition(".")[0].replace("pytorch_lightning", "lightning_fabric")
    candidates = {
        home.partition(".")[0]: function for (home, name), function in replaced.items() if name == target.name
    }
    return candidates.get(package, candidates[target.package])


def uninstall() -> None:
    """Undo `install`. Modules that were imported since get the originals too. Without an `install` it does nothing.

    >>> import torchferry as ferry
    >>> ferry.compat.uninstall()
    """
    global _prefetch
    with _lock:
        _prefetch = None
        _hook.detach()
        _loaders.unpatch()
        installed = [target for target in _TARGETS if (target.module, target.name) in replaced]
        for module, namespace in _namespaces():
            for target in installed:
                if namespace.get(target.name) is target.drop_in:
                    namespace[target.name] = _before.get((module, target.name)) or _original_for(module, target)
        _before.clear()
        replaced.clear()
